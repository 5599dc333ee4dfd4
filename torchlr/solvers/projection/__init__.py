"""Fixed-rank methods by projection and gradient descent."""
