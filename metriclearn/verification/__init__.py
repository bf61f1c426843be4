"""Uses of any learner: "are these two the same?" and "who is this?"."""
