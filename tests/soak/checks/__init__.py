"""The manual's guarantees, by subject. Each check takes the evidence, and yields what is wrong."""
