"""The pytest plugin. See docs/pytest.md."""
