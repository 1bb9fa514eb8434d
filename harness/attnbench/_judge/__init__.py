"""From runs to identities, intervals and verdicts. Everything here is pure."""
