"""The public operations. Each reads its tensors, checks them, plans and runs."""
