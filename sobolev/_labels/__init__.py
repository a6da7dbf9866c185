"""Making labels from a reference, and checking that labels can be trusted."""
