"""The database and each study's folder."""
