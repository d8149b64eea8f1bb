# Written by `oracle workflow` from the matrix. Change that, and write this again.
name: Kernel oracle

on:
  pull_request:
  merge_group:
  push:
    branches: ["main"]
  workflow_dispatch:
    inputs:
      optional:
        description: Also run the GPU and TPU rows that are not required
        type: boolean
        default: false

permissions:
  contents: read

jobs:
  row-triton-interpreted:
    name: "triton, interpreted"
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - name: Install the oracle
        env:
          ORACLE_SOURCE: "."
        run: pip install "$ORACLE_SOURCE"
      - name: Install what the row needs
        run: "pip install '.[triton]'"
      - name: Check
        run: |
          oracle check --target triton:paged_attention --target triton:mla_attention --target triton:cache_write --target triton:copy_pages --target triton:qk_norm --target triton:rms_norm --target triton:rope --target triton:norm_rope --target triton:rope_write --target triton:merge_states --target triton:merge_many --target triton:chunked_delta_rule --target triton:causal_conv --target triton:chunked_ssm --target triton:top_k --target triton:indexer_logits --target triton:slot_mapping --target triton:key_slots --target triton:cp_split --target triton:cp_gather --target triton:cp_query_lens --target triton:layer_norm --effort quick --out oracle-reports
      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: row-triton-interpreted
          path: oracle-reports
          overwrite: true

  row-cuda-compiled:
    name: "cuda, compiled"
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - name: Install the oracle
        env:
          ORACLE_SOURCE: "."
        run: pip install "$ORACLE_SOURCE"
      - name: Install what the row needs
        run: "pip install '.[cuda]'"
      - name: Check
        run: |
          oracle check --target cuda --effort quick --compile-only --out oracle-reports
      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: row-cuda-compiled
          path: oracle-reports
          overwrite: true

  row-pallas-interpreted:
    name: "pallas, interpreted"
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2]
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - name: Install the oracle
        env:
          ORACLE_SOURCE: "."
        run: pip install "$ORACLE_SOURCE"
      - name: Install what the row needs
        run: "pip install '.[pallas]'"
      - name: Check
        env:
          SHARD: ${{ matrix.shard }}
        run: |
          oracle check --target pallas --effort quick --out oracle-reports --shard "$SHARD/2"
      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: row-pallas-interpreted.${{ matrix.shard }}
          path: oracle-reports
          overwrite: true

  row-vllm-interpreted:
    name: "vLLM, interpreted"
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2]
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - name: Install the oracle
        env:
          ORACLE_SOURCE: "."
        run: pip install "$ORACLE_SOURCE"
      - name: Install what the row needs
        run: "pip install '.[triton]'"
      - name: Check
        env:
          SHARD: ${{ matrix.shard }}
        run: |
          oracle check --target vllm@0.36.0:paged_attention --target vllm@0.36.0:cache_write --target vllm@0.36.0:merge_states --effort quick --known ci/known.toml --out oracle-reports --shard "$SHARD/2"
      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: row-vllm-interpreted.${{ matrix.shard }}
          path: oracle-reports
          overwrite: true

  row-sglang-interpreted:
    name: "SGLang, interpreted"
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - name: Install the oracle
        env:
          ORACLE_SOURCE: "."
        run: pip install "$ORACLE_SOURCE"
      - name: Install what the row needs
        run: "pip install '.[triton]'"
      - name: Check
        run: |
          oracle check --target sglang@1.0.1:extend --target sglang@1.0.1:merge_states --target sglang@1.0.1:cp_split --target sglang@1.0.1:cp_query_lens --effort quick --known ci/known.toml --out oracle-reports
      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: row-sglang-interpreted
          path: oracle-reports
          overwrite: true

  row-openvino-on-the-cpu:
    name: "OpenVINO on the CPU"
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - name: Install the oracle
        env:
          ORACLE_SOURCE: "."
        run: pip install "$ORACLE_SOURCE"
      - name: Check
        run: |
          oracle check --target openvino@2026.5.1 --effort quick --known ci/known.toml --out oracle-reports
      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: row-openvino-on-the-cpu
          path: oracle-reports
          overwrite: true

  row-torch-on-the-cpu:
    name: "torch on the CPU"
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - name: Install the oracle
        env:
          ORACLE_SOURCE: "."
        run: pip install "$ORACLE_SOURCE"
      - name: Install what the row needs
        run: "pip install torch==2.13.0"
      - name: Check
        run: |
          oracle check --target torch --effort quick --known ci/known.toml --out oracle-reports
      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: row-torch-on-the-cpu
          path: oracle-reports
          overwrite: true

  row-triton-on-hopper:
    name: "triton on Hopper"
    if: github.event_name != 'pull_request' || github.event.pull_request.head.repo.full_name == github.repository
    runs-on: ${{ fromJSON('["self-hosted", "h100"]') }}
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - name: Install the oracle
        env:
          ORACLE_SOURCE: "."
        run: pip install "$ORACLE_SOURCE"
      - name: Install what the row needs
        run: "pip install '.[triton]'"
      - name: Check
        run: |
          oracle check --target triton --effort standard --require-hardware --out oracle-reports
      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: row-triton-on-hopper
          path: oracle-reports
          overwrite: true

  row-cuda-on-hopper:
    name: "cuda on Hopper"
    if: github.event_name != 'pull_request' || github.event.pull_request.head.repo.full_name == github.repository
    runs-on: ${{ fromJSON('["self-hosted", "h100"]') }}
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - name: Install the oracle
        env:
          ORACLE_SOURCE: "."
        run: pip install "$ORACLE_SOURCE"
      - name: Install what the row needs
        run: "pip install '.[cuda]'"
      - name: Check
        run: |
          oracle check --target cuda --effort standard --require-hardware --out oracle-reports
      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: row-cuda-on-hopper
          path: oracle-reports
          overwrite: true

  row-pallas-on-hopper:
    name: "pallas on Hopper"
    if: github.event_name != 'pull_request' || github.event.pull_request.head.repo.full_name == github.repository
    runs-on: ${{ fromJSON('["self-hosted", "h100"]') }}
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - name: Install the oracle
        env:
          ORACLE_SOURCE: "."
        run: pip install "$ORACLE_SOURCE"
      - name: Install what the row needs
        run: "pip install '.[pallas]' 'jax[cuda13]'"
      - name: Check
        run: |
          oracle check --target pallas:gpu_decode --target pallas:gpu_cache_write --target pallas:gpu_qk_norm --target pallas:gpu_delta_rule --effort standard --require-hardware --out oracle-reports
      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: row-pallas-on-hopper
          path: oracle-reports
          overwrite: true

  row-xla-on-torch-xla-s-cpu-runtime:
    name: "xla on torch_xla's CPU runtime"
    runs-on: ubuntu-latest
    continue-on-error: true
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - name: Install the oracle
        env:
          ORACLE_SOURCE: "."
        run: pip install "$ORACLE_SOURCE"
      - name: Install what the row needs
        run: "ci/xla-env.sh .venv/xla"
      - name: Check
        run: |
          oracle check --target xla --effort quick --python .venv/xla/bin/python --out oracle-reports
      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: row-xla-on-torch-xla-s-cpu-runtime
          path: oracle-reports
          overwrite: true

  row-pallas-on-a-tpu:
    name: "pallas on a TPU"
    if: inputs.optional
    runs-on: ${{ fromJSON('["self-hosted", "tpu"]') }}
    continue-on-error: true
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - name: Install the oracle
        env:
          ORACLE_SOURCE: "."
        run: pip install "$ORACLE_SOURCE"
      - name: Install what the row needs
        run: "pip install '.[tpu]'"
      - name: Check
        run: |
          oracle check --target pallas --effort standard --require-hardware --out oracle-reports
      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: row-pallas-on-a-tpu
          path: oracle-reports
          overwrite: true

  gate:
    if: always()
    needs:
      - row-triton-interpreted
      - row-cuda-compiled
      - row-pallas-interpreted
      - row-vllm-interpreted
      - row-sglang-interpreted
      - row-openvino-on-the-cpu
      - row-torch-on-the-cpu
      - row-triton-on-hopper
      - row-cuda-on-hopper
      - row-pallas-on-hopper
      - row-xla-on-torch-xla-s-cpu-runtime
      - row-pallas-on-a-tpu
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - name: Install the oracle
        env:
          ORACLE_SOURCE: "."
        run: pip install "$ORACLE_SOURCE"
      - uses: actions/download-artifact@v8
        with:
          pattern: row*
          path: oracle-reports
      - name: Gate
        run: |
          mkdir -p oracle-reports
          oracle gate --matrix ci/matrix.toml --summary "$GITHUB_STEP_SUMMARY" oracle-reports
      - name: Write the page
        if: ${{ !cancelled() }}
        run: oracle report --out oracle-page oracle-reports
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: page
          path: oracle-page
          overwrite: true
