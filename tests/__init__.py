"""Makes tests.zoo importable by the tests, the examples and the benchmark."""
