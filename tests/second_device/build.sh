#!/bin/sh
# Usage: sh build.sh PYTHON OUT_DIR
# Then:  CUSTOM_DEVICE_ROOT=OUT_DIR FLAGS_use_stride_kernel=0 PYTHON script.py
# OUT_DIR must hold no other .so: Paddle loads all of them at import.
set -eu
root=$("$1" -c 'import importlib.util as u; print(u.find_spec("paddle").submodule_search_locations[0])')
if [ -f "$root/libs/libphi_core.so" ]; then
  dir=$root/libs lib=libphi_core.so  # 3.x
else
  dir=$root/base lib=libpaddle.so    # 2.6
fi
mkdir -p "$2"
g++ -std=c++17 -O1 -shared -fPIC -DPADDLE_WITH_CUSTOM_DEVICE -DPADDLE_WITH_CUSTOM_KERNEL -isystem "$root/include" \
  "$(dirname "$0")"/*.cc -L"$dir" -l:"$lib" -Wl,-rpath,"$dir" -o "$2/libfaultydev.so"
