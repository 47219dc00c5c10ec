"""What has been run: reading it, adding to it, saving it, and writing plans as spreadsheets."""
