"""Products and attention: each fast form beside its plain twin."""
