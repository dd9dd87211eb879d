"""The loop nests of sorts and scans."""
