"""Front ends. Each framework is imported only in its own sub-package."""
