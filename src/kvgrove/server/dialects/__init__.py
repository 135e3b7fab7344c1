"""What each chat API calls its messages, tools and output, and the translation to ours."""
