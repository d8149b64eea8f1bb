#!/bin/sh
# Mutation testing of oracle/reference with mutmut 3, in a copy of the tree. From the root:
#
#     pip install mutmut && benchmarks/mutation.sh FOLDER
#
# It takes about ten minutes on one core. Use a new folder for each run: in an old one, mutmut does
# not try unchanged tests on new functions. In the folder, `mutmut show NAME` prints a survivor.
set -eu
folder=${1:?usage: benchmarks/mutation.sh FOLDER}

mkdir -p "$folder/oracle" "$folder/tests" "$folder/properties"
cp -R oracle/reference "$folder/oracle"
cp -R tests/reference tests/vectors tests/test_vectors.py "$folder/tests"
cp -R properties/reference "$folder/properties"
cp conftest.py "$folder"
cd "$folder"
: > oracle/__init__.py

# A mutant is dead at its first failure, so nothing is shrunk or explained.
cat >> conftest.py <<'END'
settings.register_profile("mutation", settings(), phases=["generate"], report_multiple_bugs=False)
settings.load_profile("mutation")
END
cat > pyproject.toml <<'END'
[tool.mutmut]
source_paths = ["oracle"]
also_copy = ["properties", "conftest.py"]

[tool.pytest.ini_options]
addopts = "--import-mode=importlib --tb=no --assert=plain -p no:cacheprovider"
markers = ["gpu"]
pythonpath = ["."]
END

OMP_NUM_THREADS=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 nice -n 19 mutmut run --max-children 1
mutmut results
mutmut export-cicd-stats
cat mutants/mutmut-cicd-stats.json
