"""The pool's own kernel."""
