"""The SQL of the keyword index and the vectors. Each function runs in its caller's transaction."""
