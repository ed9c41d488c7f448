"""Jobs that go from input files to result directories, as the CLI runs them."""
