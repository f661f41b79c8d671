"""The methods that iDAG and RICE are compared with, one to a file."""
