"""tokamax's attention kernels, through its private interfaces."""
