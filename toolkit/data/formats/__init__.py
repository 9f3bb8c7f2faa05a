"""One file for each way of storing rows. Each counts what it drops or guesses in `events`, in the words to tell."""
