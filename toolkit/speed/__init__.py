"""What makes a run fast, and what shows how fast it is. No choice here depends on a timing."""
