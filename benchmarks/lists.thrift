// The baseline of parameter_server.py: the same calls, with a tensor as a list of numbers.
service Lists {
  void push_gradient(1: list<double> gradient, 2: double lr),
  list<double> pull(),
}
