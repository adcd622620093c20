"""Every private name of these libraries that is used. The tests of jobs exercise each."""
