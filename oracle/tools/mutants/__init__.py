"""Mutation testing of a user's Triton kernels: which slips would a passing check have caught?"""
