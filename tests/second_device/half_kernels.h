#pragma once

// Adds float16 and bfloat16 kernels for the device with this name.
void RegisterHalfKernels(const char* device_type);
