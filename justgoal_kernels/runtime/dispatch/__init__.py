"""From a call to the kernel or the fallback that serves it, with autograd."""
