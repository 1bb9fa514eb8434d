"""Judge finished records against their baselines, an earlier record, or stated criteria."""
