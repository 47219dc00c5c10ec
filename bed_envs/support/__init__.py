"""What any room may use: errors, seeding, files, devices and the commands' shared entry."""
