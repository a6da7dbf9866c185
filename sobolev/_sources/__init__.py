"""The two sources of labels, validated where they are built."""
