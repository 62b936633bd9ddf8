"""What the Triton and the torch back ends share, and the torch one."""
