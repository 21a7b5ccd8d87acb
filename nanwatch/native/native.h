// What the files of the compiled core share. It needs Python's headers only, and keeps to what MSVC can build.
//
// A twin works on the very objects that its Python function does. The Python modules hand over their classes and
// tables with `share`, and FIELD then reads a slot of such a class as if it were a member of a struct.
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

// Attribute names and keys, interned once.
#define NAMES(X)                                                                                                       \
  X(__dict__) X(observer) X(is_replay) X(f_lasti) X(is_composite) X(real_value) X(_take) X(_sweep) X(_prune_graph)     \
  X(begin) X(finish) X(_outputs_of) X(recorder) X(stop_gradient) X(out)                                                \
  X(_guarded_scanner) X(vouch) X(_scan) X(_add) X(_scan_alone) X(_is_here)                                             \
  X(target) X(elsewhere) X(join_streams) X(mark_end) X(wait) X(launches) X(waits)

// What `share` takes, by the module that gives it. Each gives all that its twins need before it uses them.
#define SHARED(X)                                                                                                      \
  X(Site) X(ApiCall) X(is_users) X(classify)                                                                          \
  X(Observer) X(current)                                                                                               \
  X(Tensor) X(has_memory) X(inplace_version) X(detach) X(is_dense) X(is_contiguous) X(data_ptr) X(element_size)        \
  X(shape) X(dtype) X(persistable) X(stop_gradient) X(gradient) X(gradient_of)                                         \
  X(LayerInfo) X(Inventory) X(OutputScans) X(on_layer) X(fail_scans)                                                   \
  X(ExternalTensor) X(TapedTensor) X(Entry) X(Tape) X(blank_entry) X(clock) X(unchanging) X(partial)                                    \
  X(Recorder) X(record_op) X(OpSpec) X(current_execution_state) X(report_internal_error)                                                 \
  X(Counts) X(kind_of) X(tally)

// The slots that the twins use, by class. None of them is ever left unset.
#define FIELDS(X)                                                                                                      \
  X(Observer, on_op) X(Observer, on_layer) X(Observer, before_write)                                                   \
  X(LayerInfo, column) X(LayerInfo, inventory) X(LayerInfo, is_guarded)                                                \
  X(LayerInfo, is_scanned) X(LayerInfo, may_guard) X(LayerInfo, ref)                                                   \
  X(Inventory, now) X(Inventory, scans_layers)                                                                         \
  X(OutputScans, scanner) X(OutputScans, layers) X(OutputScans, _known) X(OutputScans, _inventory)                     \
  X(OutputScans, _depth) X(OutputScans, _last_output) X(OutputScans, _is_last_scanned)                                 \
  X(ExternalTensor, content) X(ExternalTensor, tensor) X(ExternalTensor, version)                                                                    \
  X(TapedTensor, entry) X(TapedTensor, index) X(TapedTensor, is_differentiable) X(TapedTensor, state_name) X(TapedTensor, value)                          \
  X(TapedTensor, version)                                                                                                     \
  X(Entry, time) X(Entry, spec) X(Entry, site) X(Entry, execution_state) X(Entry, generation) X(Entry, is_call)                \
  X(Entry, sources) X(Entry, arguments) X(Entry, is_finished) X(Entry, is_released) X(Entry, is_differentiable)        \
  X(Entry, api_call)                                                                                                   \
  X(Tape, _links) X(Tape, _constants) X(Tape, _graph) X(Tape, _generation) X(Tape, _prune_at) X(Tape, _calls)          \
  X(Tape, _bytes) X(Tape, _forget)                                                                                     \
  X(Recorder, tape) X(Recorder, trace) X(OpSpec, function) X(OpSpec, only_computes)

#define DECLARE_OBJECT(text) PyObject* text;
#define DECLARE_OFFSET(class, field) Py_ssize_t class##_##field;
extern struct Names { NAMES(DECLARE_OBJECT) } name;
extern struct Shared { SHARED(DECLARE_OBJECT) } shared;
extern struct Offsets { FIELDS(DECLARE_OFFSET) } offsets;

#define FIELD(object, class, field) (*(PyObject**)((char*)(object) + offsets.class##_##field))
#define IS(object, class) ((PyObject*)Py_TYPE(object) == shared.class)
#define FAST(function) (PyCFunction)(void (*)(void))function, METH_FASTCALL

static inline PyObject* new_reference(PyObject* object) {
  Py_INCREF(object);
  return object;
}

static inline PyObject* call_with(PyObject* function, PyObject* argument) {
  return PyObject_Vectorcall(function, &argument, 1, NULL);
}

// The value of a property of `object`'s class. This spares the search for it by name.
static inline PyObject* get_property(PyObject* property, PyObject* object) {
  const descrgetfunc get = Py_TYPE(property)->tp_descr_get;
  return get ? get(property, object, (PyObject*)Py_TYPE(object)) : new_reference(property);
}

static inline PyObject* call_method(PyObject* self, PyObject* method) {
#if PY_VERSION_HEX < 0x03090000
  return PyObject_CallMethodObjArgs(self, method, NULL);
#else
  return PyObject_VectorcallMethod(method, &self, 1, NULL);
#endif
}

// Borrowed. NULL if the dict has no entry for the object's id, or on an error.
static inline PyObject* get_by_id(PyObject* dict, PyObject* object) {
  PyObject* key = PyLong_FromVoidPtr(object);
  PyObject* found = key ? PyDict_GetItemWithError(dict, key) : NULL;
  Py_XDECREF(key);
  return found;
}

static inline int has_arguments(Py_ssize_t given, Py_ssize_t fewest, Py_ssize_t most) {
  if (given < fewest || given > most) PyErr_Format(PyExc_TypeError, "%zd arguments are the wrong number", given);
  return fewest <= given && given <= most;
}

static inline PyObject* number_unless_failed(Py_ssize_t number) {
  return number < 0 ? NULL : PyLong_FromSsize_t(number);
}

static inline PyObject* none_unless_failed(int status) { return status < 0 ? NULL : new_reference(Py_None); }

// These consume `result`, which may be NULL, and give -1 on an error.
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

static inline int put(PyObject** field, PyObject* result) {
  if (!result) return -1;
  Py_XSETREF(*field, result);
  return 0;
}

static inline int append_new(PyObject* list, PyObject* result) {
  int status = result ? PyList_Append(list, result) : -1;
  Py_XDECREF(result);
  return status;
}

// A tuple of two, which may be NULL. It consumes both.
static inline PyObject* pair_of(PyObject* first, PyObject* second) {
  PyObject* pair = first && second ? PyTuple_Pack(2, first, second) : NULL;
  Py_XDECREF(first);
  Py_XDECREF(second);
  return pair;
}

// As in kernel.cu.
enum Kind { NOT_MEASURED = -1, F16, BF16, F32, F64 };
static inline int width_of(int kind) { return kind == F64 ? 8 : kind == F32 ? 4 : 2; }

// A dense stretch of memory.
typedef struct {
  uint64_t address, elements;
  int kind;
} Run;

// What a scan finds, laid out as a slot in kernel.cu.
typedef struct {
  uint64_t nan, posinf, neginf;
  double peak, first;
} Reading;

// peaks.c
const char* choose_instructions(void);
Reading measure(const void* address, size_t elements, int kind);

// module.c. Hands the error that is set to `handler(first, error)`; -1 if it is to go on to the user.
int report_failure(PyObject* handler, PyObject* first);

// sites.c. As `user_call` gives it.
PyObject* find_user_call(PyObject* boundary);

// tensors.c; each gives -1 on an error.
Py_ssize_t elements_of(PyObject* tensor);
Py_ssize_t size_of(PyObject* tensor);
Py_ssize_t version_of(PyObject* tensor);
// The tensors in a tuple of tensors and Nones; -1 for anything else.
Py_ssize_t count_tensors(PyObject* result);

// layers.c. NULL without an error if it leaves the call to Python.
PyObject* handle_layer(PyObject* outputs, PyObject* call, PyObject* const* args, size_t count, PyObject* keywords);

// queue.c
int queue_tensor(PyObject* queue, PyObject* tensor, int may_wait);
int is_waiting(PyObject* queue, PyObject* tensor);

extern PyTypeObject WrapperType, ObservingType, QueueType;
extern PyMethodDef site_functions[], tensor_functions[];
extern PyMethodDef tape_methods[], recorder_methods[];

#ifdef __GNUC__
#pragma GCC visibility pop
#endif
#endif
