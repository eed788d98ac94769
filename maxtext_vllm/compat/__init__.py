"""Every patch of, or reach into, another package. Each says what would let it go."""
