"""The loss, its weights and the optimiser, each usable in a loop of your own."""
