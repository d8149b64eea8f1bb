"""The integer arithmetic of pages."""

import math

from hypothesis import given
from hypothesis import strategies as st

from oracle import reference as ref

lengths = st.integers(1, 2**22)
seq_counts = st.integers(1, ref.TPU_TABLE_ENTRIES)
word_divisors = st.sampled_from([1, 2, 4, 8, 16, 32])
counts = st.integers(1, 300)


@given(st.integers(-3, 2**70))
def test_the_next_power_of_2_is_the_least_that_is_enough(n):
    assert ref.next_power_of_2(n) == next(2**e for e in range(72) if 2**e >= n)


@given(lengths | st.integers(1, 8193), seq_counts)
def test_both_page_sizes_are_powers_of_two(length, seqs):
    assert ref.tpu_page_size(length) in (16, 32, 64, 128, 256)
    assert ref.tpu_min_page_size(length, seqs).bit_count() == 1


@given(lengths, seq_counts)
def test_the_minimum_page_size_fits_the_table_and_half_of_it_does_not(length, seqs):
    page_size = ref.tpu_min_page_size(length, seqs)
    assert ref.tpu_max_seqs(length, page_size) >= seqs
    assert page_size == 1 or ref.tpu_max_seqs(length, page_size // 2) < seqs


@given(lengths, lengths, seq_counts, seq_counts)
def test_the_minimum_page_size_never_falls_as_length_or_sequences_grow(a, b, m, n):
    assert ref.tpu_min_page_size(min(a, b), min(m, n)) <= ref.tpu_min_page_size(a, m)


@given(counts, counts, counts, word_divisors)
def test_page_bytes_are_linear_in_the_page_size(page_size, kv_heads, head_size, bits):
    of_one_token = ref.tpu_page_bytes(1, kv_heads, head_size, bits)
    assert ref.tpu_page_bytes(page_size, kv_heads, head_size, bits) == page_size * of_one_token


@given(counts, counts, counts, word_divisors)
def test_page_bytes_exceed_the_shapes_unless_heads_fill_words(page_size, kv_heads, head_size, bits):
    (shape,) = ref.cache_shapes("tpu", ref.CacheShape(1, page_size, kv_heads, head_size, 1))
    spare = ref.tpu_page_bytes(page_size, kv_heads, head_size, bits) - math.prod(shape) * bits // 8
    assert spare >= 0
    assert (spare == 0) == (2 * kv_heads % ref.tpu_packing(bits) == 0)


@given(counts, counts, counts, st.sampled_from([1, 2, 4]))
def test_page_bytes_are_those_of_the_packed_layout(page_size, kv_heads, head_size, itemsize):
    sizes = page_size, kv_heads, head_size
    (shape,) = ref.cache_shapes("tpu_packed", ref.CacheShape(1, *sizes, itemsize))
    assert ref.tpu_page_bytes(*sizes, 8 * itemsize) == math.prod(shape) * itemsize


@given(word_divisors)
def test_packed_elements_fill_a_word(bits):
    assert bits * ref.tpu_packing(bits) == 32


@given(st.integers(1, 2**24) | st.integers(2**17, 2**24))
def test_a_block_of_slices_is_the_largest_that_fits_vector_memory(page_bytes):
    fitting = [2**e for e in range(7) if 2**e * page_bytes <= 2**24]
    assert ref.tpu_slices_per_block(page_bytes) == max(fitting)
