"""Language models as their kinds of layer, and what each kind needs of a kernel."""
