"""What several families share: estimates from the data, steps, and base classes."""
