"""What stands behind the fixtures. Only programs import it: the conformance suites, and those that tests start."""
