"""What a kernel computes with: tensors, their storage, and numbers known only at run time."""
