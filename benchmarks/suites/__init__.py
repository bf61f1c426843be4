"""Each suite is a function that takes the data sets and returns a Markdown table."""
