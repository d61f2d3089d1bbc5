# The generated clients for other languages.
