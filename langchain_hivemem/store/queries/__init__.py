"""The store's SQL. Each function runs inside its caller's transaction."""
