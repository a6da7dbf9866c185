"""Planning a run, and driving the compiled loop."""
