// Declares what the files of the compiled core share. The core needs only Python's headers, and MSVC can build it.
//
// A twin works on the same objects as its Python function. The Python modules hand over their classes and tables with
// `share`, and FIELD then reads a slot of such a class as if it were a member of a struct.
//
// Unless its comment says otherwise, a function that fails sets a Python error, and returns NULL or -1. An object that
// a function returns is a new reference.
#ifndef NANWATCH_NATIVE_H
#define NANWATCH_NATIVE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <frameobject.h>
#include <stddef.h>
#include <stdint.h>
#include <structmember.h>

#if PY_VERSION_HEX < 0x03090000
#define PyObject_Vectorcall _PyObject_Vectorcall
#define Py_TPFLAGS_HAVE_VECTORCALL _Py_TPFLAGS_HAVE_VECTORCALL
#endif

#ifdef __GNUC__
#pragma GCC visibility push(hidden)
#endif

// Lists the attribute names and keys that are interned once. `name.wait` is the string "wait".
#define NAMES(X)         \
  X(__dict__)            \
  X(_add)                \
  X(_is_here)            \
  X(_outputs_of)         \
  X(_prune_graph)        \
  X(_scan)               \
  X(_scan_alone)         \
  X(_scanner_to_cover)   \
  X(_sweep)              \
  X(_with_sources)       \
  X(begin)               \
  X(cover_deferred)      \
  X(f_lasti)             \
  X(finish)              \
  X(is_composite)        \
  X(is_replay)           \
  X(join_streams)        \
  X(launches)            \
  X(mark_end)            \
  X(observer)            \
  X(other_stream_events) \
  X(out)                 \
  X(real_value)          \
  X(recorder)            \
  X(target)              \
  X(value)               \
  X(wait)                \
  X(waits)

// Lists the objects that `share` takes, as members of `shared`. Each module gives its own before it uses its twins.
#define SHARED(X)                   \
  /* from core/sites.py */          \
  X(Site)                           \
  X(ApiCall)                        \
  X(is_user_by_file)                \
  X(classify)                       \
  /* from framework/observers.py */ \
  X(Observer)                       \
  X(current)                        \
  /* from framework/tensors.py */   \
  X(Tensor)                         \
  X(has_memory)                     \
  X(inplace_version)                \
  X(detach)                         \
  X(is_dense)                       \
  X(is_contiguous)                  \
  X(data_ptr)                       \
  X(element_size)                   \
  X(shape)                          \
  X(dtype)                          \
  X(persistable)                    \
  X(stop_gradient)                  \
  X(gradient)                       \
  X(gradient_of)                    \
  /* from scan/compiled.py */       \
  X(Counts)                         \
  X(kind_of)                        \
  X(counters)                       \
  /* from capture/outputs.py */     \
  X(LayerInfo)                      \
  X(Inventory)                      \
  X(OutputScans)                    \
  X(on_layer)                       \
  X(fail_scans)                     \
  /* from capture/tape.py */        \
  X(ExternalTensor)                 \
  X(TapedTensor)                    \
  X(Entry)                          \
  X(Tape)                           \
  X(clock)                          \
  X(partial)                        \
  X(blank_entry)                    \
  X(immutable_types)                \
  /* from capture/recorder.py */    \
  X(Recorder)                       \
  X(record_op)                      \
  X(OpSpec)                         \
  X(current_execution_state)        \
  X(report_internal_error)

// Lists the slots that the twins use, with their classes. The Python code must never leave one of them unset.
#define FIELDS(X)                   \
  X(Observer, on_op)                \
  X(Observer, on_layer)             \
  X(Observer, before_write)         \
  X(LayerInfo, column)              \
  X(LayerInfo, inventory)           \
  X(LayerInfo, is_covered)          \
  X(LayerInfo, is_scanned)          \
  X(LayerInfo, may_cover)           \
  X(LayerInfo, ref)                 \
  X(Inventory, now)                 \
  X(Inventory, scans_layers)        \
  X(OutputScans, layers)            \
  X(OutputScans, _scanner)          \
  X(OutputScans, _known)            \
  X(OutputScans, _inventory)        \
  X(OutputScans, _depth)            \
  X(OutputScans, _last_output)      \
  X(OutputScans, _is_last_scanned)  \
  X(ExternalTensor, content)        \
  X(ExternalTensor, tensor)         \
  X(ExternalTensor, version)        \
  X(TapedTensor, entry)             \
  X(TapedTensor, index)             \
  X(TapedTensor, is_differentiable) \
  X(TapedTensor, state_name)        \
  X(TapedTensor, value)             \
  X(TapedTensor, version)           \
  X(Entry, time)                    \
  X(Entry, spec)                    \
  X(Entry, site)                    \
  X(Entry, stack)                   \
  X(Entry, api_call)                \
  X(Entry, execution_state)         \
  X(Entry, generation)              \
  X(Entry, is_call)                 \
  X(Entry, sources)                 \
  X(Entry, arguments)               \
  X(Entry, is_finished)             \
  X(Entry, is_released)             \
  X(Entry, is_differentiable)       \
  X(Tape, _taped)                   \
  X(Tape, _pop_taped)               \
  X(Tape, _constants)               \
  X(Tape, _graph)                   \
  X(Tape, _generation)              \
  X(Tape, _prune_at)                \
  X(Tape, _calls)                   \
  X(Tape, _bytes)                   \
  X(Recorder, tape)                 \
  X(Recorder, trace)                \
  X(OpSpec, function)               \
  X(OpSpec, only_computes)

#define DECLARE_OBJECT(text) PyObject* text;
#define DECLARE_OFFSET(class, field) Py_ssize_t class##_##field;
extern struct Names {
  NAMES(DECLARE_OBJECT)
} name;
extern struct Shared {
  SHARED(DECLARE_OBJECT)
} shared;
extern struct Offsets {
  FIELDS(DECLARE_OFFSET)
} offsets;

// Reads or writes a slot of an object of a shared class.
#define FIELD(object, class, field) (*(PyObject**)((char*)(object) + offsets.class##_##field))
// Says whether an object is of exactly that shared class.
#define IS(object, class) ((PyObject*)Py_TYPE(object) == shared.class)
// Fills in the function and the flags of a PyMethodDef, for a function that takes an array of arguments.
#define FAST(function) (PyCFunction)(void (*)(void)) function, METH_FASTCALL

static inline PyObject* new_reference(PyObject* object) {
  Py_INCREF(object);
  return object;
}

// Calls a function with one argument.
static inline PyObject* call_with(PyObject* function, PyObject* argument) {
  return PyObject_Vectorcall(function, &argument, 1, NULL);
}

// Reads a property of the object's class. This is faster than searching for the property by its name.
static inline PyObject* get_property(PyObject* property, PyObject* object) {
  const descrgetfunc get = Py_TYPE(property)->tp_descr_get;
  if (!get) {
    return new_reference(property);
  }
  return get(property, object, (PyObject*)Py_TYPE(object));
}

// Calls a method with no arguments.
static inline PyObject* call_method(PyObject* self, PyObject* method) {
#if PY_VERSION_HEX < 0x03090000
  return PyObject_CallMethodObjArgs(self, method, NULL);
#else
  return PyObject_VectorcallMethod(method, &self, 1, NULL);
#endif
}

// Returns a borrowed reference to dict[id(object)]. If there is none, it returns NULL without an error.
static inline PyObject* get_by_id(PyObject* dict, PyObject* object) {
  PyObject* key = PyLong_FromVoidPtr(object);
  if (!key) {
    return NULL;
  }
  PyObject* found = PyDict_GetItemWithError(dict, key);
  Py_DECREF(key);
  return found;
}

// Returns whether a function was given an allowed number of arguments. If not, it sets an error.
static inline int has_arguments(Py_ssize_t given, Py_ssize_t fewest, Py_ssize_t most) {
  if (fewest <= given && given <= most) {
    return 1;
  }
  PyErr_Format(PyExc_TypeError, "%zd arguments are the wrong number", given);
  return 0;
}

// Turns a C function's result into a Python int, or into NULL if the function has failed.
static inline PyObject* number_unless_failed(Py_ssize_t number) {
  if (number < 0) {
    return NULL;
  }
  return PyLong_FromSsize_t(number);
}

// Turns a C function's status into None, or into NULL if the function has failed.
static inline PyObject* none_unless_failed(int status) {
  if (status < 0) {
    return NULL;
  }
  Py_RETURN_NONE;
}

// The next five functions take the results of other calls. They consume those references, and fail if one is NULL.

// Returns 1 if the result is true, and 0 if it is false or None.
static inline int truth_of(PyObject* result) {
  if (!result) {
    return -1;
  }
  const int truth = PyObject_IsTrue(result);
  Py_DECREF(result);
  return truth;
}

// Returns the result as a C integer.
static inline Py_ssize_t number_of(PyObject* result) {
  if (!result) {
    return -1;
  }
  const Py_ssize_t number = PyLong_AsSsize_t(result);
  Py_DECREF(result);
  return number;
}

// Stores the result in a field, in place of what was there.
static inline int put(PyObject** field, PyObject* result) {
  if (!result) {
    return -1;
  }
  Py_XSETREF(*field, result);
  return 0;
}

// Appends the result to a list.
static inline int append_new(PyObject* list, PyObject* result) {
  if (!result) {
    return -1;
  }
  const int status = PyList_Append(list, result);
  Py_DECREF(result);
  return status;
}

// Returns a tuple of two results.
static inline PyObject* pair_of(PyObject* first, PyObject* second) {
  PyObject* pair = NULL;
  if (first && second) {
    pair = PyTuple_Pack(2, first, second);
  }
  Py_XDECREF(first);
  Py_XDECREF(second);
  return pair;
}

// The floating-point formats, as in core/arrays.py and kernel.cu.
enum Kind {
  NOT_MEASURED = -1,
  F16,
  BF16,
  F32,
  F64,
};

// Returns the bytes in one element.
static inline int width_of(int kind) {
  if (kind == F64) {
    return 8;
  }
  if (kind == F32) {
    return 4;
  }
  return 2;
}

// Describes contiguous elements in memory.
typedef struct {
  uint64_t address;
  uint64_t elements;
  int kind;
} Extent;

// Holds what a scan finds in one tensor. It is laid out as `Slot` in kernel.cu.
typedef struct {
  uint64_t nan;
  uint64_t posinf;
  uint64_t neginf;
  double peak;   // the largest finite magnitude
  double first;  // the first element
} Reading;

// peaks.c

// Picks the fastest loops that this processor can run, and returns the name of their instruction set.
const char* choose_instructions(void);
// Scans elements in the host's memory. It uses no Python object, so it may run without the GIL.
Reading measure(const void* address, size_t elements, int kind);

// module.c

// Clears the error that is set, and calls handler(first, error). It fails if the handler raises.
int report_failure(PyObject* handler, PyObject* first);

// sites.c

// Returns what user_stack in core/sites.py does. `boundary` may be NULL.
PyObject* find_user_stack(PyObject* boundary);

// Returns what user_call in core/sites.py does. `boundary` may be NULL.
PyObject* find_user_call(PyObject* boundary);

// tensors.c

Py_ssize_t elements_of(PyObject* tensor);
Py_ssize_t size_of(PyObject* tensor);
Py_ssize_t version_of(PyObject* tensor);
// Counts the tensors in a tuple of tensors and Nones. For anything else it returns -1, without an error.
Py_ssize_t count_tensors(PyObject* result);

// layers.c

// Calls a layer as OutputScans.on_layer does. To leave the call to that method, it returns NULL without an error.
PyObject* handle_layer(PyObject* outputs, PyObject* call, PyObject* const* args, size_t count, PyObject* keywords);

// queue.c

// Does as Scanner.add, or with `may_defer` as Scanner.add_deferred.
int queue_tensor(PyObject* queue, PyObject* tensor, int may_defer);
// Returns whether the queue has put off the scan of this tensor.
int is_deferred(PyObject* queue, PyObject* tensor);

// module.c puts these into the module.
extern PyTypeObject WrapperType;
extern PyTypeObject ObservingType;
extern PyTypeObject QueueType;
extern PyTypeObject CudaQueueType;
extern PyMethodDef site_functions[];
extern PyMethodDef tensor_functions[];
extern PyMethodDef tape_methods[];
extern PyMethodDef recorder_methods[];

#ifdef __GNUC__
#pragma GCC visibility pop
#endif
#endif
