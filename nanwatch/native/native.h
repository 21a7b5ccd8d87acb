// What the files of the compiled core share. It needs Python's headers only, and keeps to what MSVC can build.
#ifndef NANWATCH_NATIVE_H
#define NANWATCH_NATIVE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stddef.h>
#include <stdint.h>

#if PY_VERSION_HEX < 0x03090000
#define PyObject_Vectorcall _PyObject_Vectorcall
#define Py_TPFLAGS_HAVE_VECTORCALL _Py_TPFLAGS_HAVE_VECTORCALL
#endif

#ifdef __GNUC__
#pragma GCC visibility push(hidden)
#endif

// The attribute names that the core reads, interned once.
#define NAMES(X)                                                                                                      \
  X(observer) X(on_op) X(on_layer) X(before_write) X(ref) X(inventory) X(now) X(column) X(is_scanned) X(may_guard)    \
  X(is_guarded) X(gives_floats) X(scanner) X(layers) X(add) X(add_behind) X(_inventory) X(_depth) X(_last_output)     \
  X(_is_last_scanned) X(_note_guard) X(_scan) X(_fail) X(shape) X(dtype) X(data_ptr) X(is_dense) X(is_contiguous)     \
  X(element_size) X(target) X(retarget)

#define DECLARE_NAME(text) PyObject* text;
extern struct Names { NAMES(DECLARE_NAME) } name;

static inline PyObject* call_method(PyObject* self, PyObject* method) {
#if PY_VERSION_HEX < 0x03090000
  return PyObject_CallMethodObjArgs(self, method, NULL);
#else
  return PyObject_VectorcallMethod(method, &self, 1, NULL);
#endif
}

// These two consume `result`, which may be NULL, and give -1 on an error.
static inline int truth_of(PyObject* result) {
  int truth = result ? PyObject_IsTrue(result) : -1;
  Py_XDECREF(result);
  return truth;
}

static inline Py_ssize_t number_of(PyObject* result) {
  Py_ssize_t number = result ? PyLong_AsSsize_t(result) : -1;
  Py_XDECREF(result);
  return number;
}

// As in kernel.cu.
enum Kind { NOT_MEASURED = -1, F16, BF16, F32, F64 };
static inline int width_of(int kind) { return kind == F64 ? 8 : kind == F32 ? 4 : 2; }

typedef struct {
  double peak, first;
  uint64_t nan, posinf, neginf;
} Reading;

// peaks.c
const char* choose_instructions(void);
Reading measure(const void* address, size_t elements, int kind);

// wrappers.c, layers.c, queue.c
extern PyTypeObject WrapperType, LayerHandlerType, QueueType;
PyObject* handle_layer(PyObject* handler, PyObject* call, PyObject* const* args, size_t count, PyObject* keywords,
                       int* declined);

#ifdef __GNUC__
#pragma GCC visibility pop
#endif
#endif
