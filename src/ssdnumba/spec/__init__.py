"""What an operation takes and gives. Checks, results, `explain` and the adapters' shape rules derive from it."""
