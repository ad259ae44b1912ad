"""Each benchmark checks its contenders, times them, and writes its tables into the manual."""
