// Queue: the twin of Scanner.add, add_behind, add_all and flush, for dense, contiguous, real tensors on one device.
// On the CPU it scans at once. On a GPU it batches launches of kernel.cu. Any other tensor goes to `slowly`.
#include "native.h"

#ifdef _WIN32
#define CUDA_CALL __stdcall
#else
#define CUDA_CALL
#endif

// These mirror kernel.cu and launcher.py.
enum { THREADS = 256, BLOCK_BYTES = 32768, FEW = 8, MANY = 168, GUARDED = 4, FLAG_BITS = 3, GUARDED_BLOCKS = 128 };
enum { DEVICE_ORDINAL = 9, HOLD_ELEMENTS = 1 << 20, LONG_SCAN_BYTES = 1 << 20, KNOWN_TYPES = 64, NOT_ASKED = -2 };

typedef struct {
  uint64_t address, meta;
  uint32_t end_block, slot;
} Entry;

typedef struct {
  uint64_t target, count;
  Entry entries[MANY];
} Table;

typedef struct {
  uint64_t address, elements;
  int kind;
} Run;

typedef int(CUDA_CALL* LaunchKernel)(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*,
                                     void**, void**);
typedef int(CUDA_CALL* PointerAttribute)(void*, int, uint64_t);

typedef struct {
  PyObject_HEAD
  PyObject *kind_of, *is_here;       // is_here is None where every tensor is
  PyObject *slowly, *kinds, *held;   // the scanner's, from `begin`
  PyObject *peaks, *scalars, *bad;   // the CPU's results
  PyObject* launcher;                // None on the CPU
  PyObject *waiting, *riding;        // the tensor of `behind`, and one whose guarded entry is in `table`
  LaunchKernel launch_kernel;
  PointerAttribute pointer_attribute;
  void *scan_few, *scan_many;
  int device, all_held_are_floats;
  signed char kind_by_type[KNOWN_TYPES];
  uint64_t held_elements, launches;
  Run behind;
  Py_ssize_t behind_slot;
  Table table;
} Queue;

static int count_elements(PyObject* tensor, uint64_t* elements) {
  PyObject* shape = PyObject_GetAttr(tensor, name.shape);
  PyObject* sizes = shape ? PySequence_Fast(shape, "a tensor's shape must be a sequence") : NULL;
  Py_XDECREF(shape);
  if (!sizes) return -1;
  *elements = 1;
  for (Py_ssize_t axis = 0; axis < PySequence_Fast_GET_SIZE(sizes); ++axis) {
    const Py_ssize_t size = PyLong_AsSsize_t(PySequence_Fast_GET_ITEM(sizes, axis));
    *elements *= size > 0 ? (uint64_t)size : 0;
  }
  Py_DECREF(sizes);
  return PyErr_Occurred() ? -1 : 0;
}

// Sets NOT_MEASURED for a tensor that is not of a real floating-point type. Asking for the type is slow, so it is
// left out for four bytes that are promised to be floats.
static int find_kind(Queue* self, PyObject* tensor, int is_float, int* kind) {
  const Py_ssize_t width = number_of(call_method(tensor, name.element_size));
  if (width < 0) return -1;
  *kind = F32;
  if (is_float && width == 4) return 0;
  PyObject* dtype = PyObject_GetAttr(tensor, name.dtype);
  const Py_ssize_t type = number_of(dtype ? PyNumber_Long(dtype) : NULL);
  Py_XDECREF(dtype);
  if (PyErr_Occurred()) return -1;
  const int is_cached = 0 <= type && type < KNOWN_TYPES;
  *kind = is_cached ? self->kind_by_type[type] : NOT_ASKED;
  if (*kind == NOT_ASKED) {
    PyObject* answer = PyObject_CallFunctionObjArgs(self->kind_of, tensor, NULL);
    if (!answer) return -1;
    *kind = answer == Py_None ? NOT_MEASURED : (int)PyLong_AsLong(answer);
    Py_DECREF(answer);
    if (is_cached) self->kind_by_type[type] = (signed char)*kind;
  }
  if (*kind != NOT_MEASURED && width_of(*kind) != width) *kind = NOT_MEASURED;  // complex
  return 0;
}

static int is_on_device(Queue* self, PyObject* tensor, uint64_t address) {
  if (self->launcher != Py_None) {
    int device = -1;
    return self->pointer_attribute(&device, DEVICE_ORDINAL, address) == 0 && device == self->device;
  }
  return self->is_here == Py_None ? 1 : truth_of(PyObject_CallFunctionObjArgs(self->is_here, tensor, NULL));
}

// 1 if the tensor is an ordinary one, whose memory `run` then describes; 0 if not; -1 on an error.
// `run->elements` is kept if it is known already.
static int describe(Queue* self, PyObject* tensor, int is_float, Run* run) {
  int status = truth_of(call_method(tensor, name.is_dense));
  if (status <= 0) return status;
  PyObject* address = call_method(tensor, name.data_ptr);
  if (!address) return -1;
  run->address = address == Py_None ? 0 : PyLong_AsUnsignedLongLong(address);
  Py_DECREF(address);
  if (!run->address || PyErr_Occurred()) return PyErr_Occurred() ? -1 : 0;
  if ((status = truth_of(call_method(tensor, name.is_contiguous))) <= 0) return status;
  if ((!run->elements && count_elements(tensor, &run->elements) < 0) || find_kind(self, tensor, is_float, &run->kind) < 0) return -1;
  if (!run->elements || run->kind == NOT_MEASURED) return 0;
  return is_on_device(self, tensor, run->address);
}

static int append_new(PyObject* list, PyObject* item) {
  int status = item ? PyList_Append(list, item) : -1;
  Py_XDECREF(item);
  return status;
}

static int note_bad(Queue* self, const Reading* reading) {
  PyObject* slot = PyLong_FromSsize_t(PyList_GET_SIZE(self->kinds));
  PyObject* counts = Py_BuildValue("KKK", reading->nan, reading->posinf, reading->neginf);
  int status = slot && counts ? PyDict_SetItem(self->bad, slot, counts) : -1;
  Py_XDECREF(slot);
  Py_XDECREF(counts);
  return status;
}

static int scan_on_host(Queue* self, const Run* run) {
  PyThreadState* thread = run->elements * width_of(run->kind) > LONG_SCAN_BYTES ? PyEval_SaveThread() : NULL;
  const Reading reading = measure((const void*)(uintptr_t)run->address, (size_t)run->elements, run->kind);
  if (thread) PyEval_RestoreThread(thread);
  if ((reading.nan || reading.posinf || reading.neginf) && note_bad(self, &reading) < 0) return -1;
  if (append_new(self->peaks, PyFloat_FromDouble(reading.peak)) < 0) return -1;
  return append_new(self->scalars, PyFloat_FromDouble(reading.first));
}

// Launcher.target is (address of the slots, their number, the stream), or None when that must be worked out again.
static int find_target(Queue* self, void** stream) {
  const Py_ssize_t slots = PyList_GET_SIZE(self->kinds) + 1;
  PyObject* target = PyObject_GetAttr(self->launcher, name.target);
  if (target && (target == Py_None || PyLong_AsSsize_t(PyTuple_GET_ITEM(target, 1)) <= slots)) {
    PyObject* needed = PyLong_FromSsize_t(slots);
    Py_SETREF(target, needed ? PyObject_CallMethodObjArgs(self->launcher, name.retarget, needed, NULL) : NULL);
    Py_XDECREF(needed);
  }
  if (!target) return -1;
  self->table.target = PyLong_AsUnsignedLongLong(PyTuple_GET_ITEM(target, 0));
  *stream = PyLong_AsVoidPtr(PyTuple_GET_ITEM(target, 2));
  Py_DECREF(target);
  return PyErr_Occurred() ? -1 : 0;
}

static int launch(Queue* self) {
  Table* table = &self->table;
  if (!table->count) return 0;
  void *kernel = table->count <= FEW ? self->scan_few : self->scan_many, *stream, *parameters[] = {table};
  const unsigned blocks = table->entries[table->count - 1].end_block;
  int status = find_target(self, &stream);
  if (status == 0 && self->launch_kernel(kernel, blocks, 1, 1, THREADS, 1, 1, 0, stream, parameters, NULL)) {
    status = truth_of(PyObject_CallMethod(self->launcher, "launch_in_context", "KIK", (uint64_t)(uintptr_t)kernel, blocks,
                                          (uint64_t)(uintptr_t)parameters));
  }
  table->count = 0;
  ++self->launches;
  Py_CLEAR(self->riding);
  return status < 0 ? -1 : 0;
}

static int add_entry(Queue* self, const Run* run, Py_ssize_t slot, int is_guarded) {
  Table* table = &self->table;
  if (table->count == MANY && launch(self) < 0) return -1;
  uint64_t blocks = (run->elements * width_of(run->kind) + BLOCK_BYTES - 1) / BLOCK_BYTES;
  if (is_guarded && blocks > GUARDED_BLOCKS) blocks = GUARDED_BLOCKS;
  Entry* entry = &table->entries[table->count];
  entry->address = run->address;
  entry->meta = run->elements << FLAG_BITS | (uint64_t)run->kind | (is_guarded ? GUARDED : 0);
  entry->end_block = (uint32_t)blocks + (table->count ? entry[-1].end_block : 0);
  entry->slot = (uint32_t)slot;
  ++table->count;
  return 0;
}

// Give the tensor the next slot. On a GPU the caller keeps it alive until the next launch.
static int take_slot(Queue* self, PyObject* tensor, int is_float, uint64_t elements) {
  Run run = {0, elements, F32};
  const int is_ordinary = describe(self, tensor, is_float, &run), is_host = self->launcher == Py_None;
  if (is_ordinary < 0) return -1;
  if (is_ordinary) {
    const int status = is_host ? scan_on_host(self, &run) : add_entry(self, &run, PyList_GET_SIZE(self->kinds), 0);
    return status < 0 ? -1 : append_new(self->kinds, PyLong_FromLong(run.kind));
  }
  if (truth_of(PyObject_CallFunctionObjArgs(self->slowly, tensor, NULL)) < 0) return -1;
  if (is_host && append_new(self->peaks, PyFloat_FromDouble(0.0)) < 0) return -1;
  return is_host ? append_new(self->scalars, PyFloat_FromDouble(0.0)) : 0;
}

static int take_slots(Queue* self, PyObject* tensors, int are_floats) {
  for (Py_ssize_t index = 0; index < PyList_GET_SIZE(tensors); ++index) {
    PyObject* tensor = PyList_GET_ITEM(tensors, index);
    Py_INCREF(tensor);
    const int status = take_slot(self, tensor, are_floats, 0);
    Py_DECREF(tensor);
    if (status < 0) return -1;
  }
  return 0;
}

// Launch all that has been put off, with `more` behind it.
static int flush_with(Queue* self, PyObject* more, int are_floats) {
  int status = 0;
  if (self->waiting) {  // nothing came after it that could stand guard
    status = add_entry(self, &self->behind, self->behind_slot, 0);
    if (status == 0) status = PyList_SetItem(self->kinds, self->behind_slot, PyLong_FromLong(self->behind.kind));
  }
  if (status == 0) status = take_slots(self, self->held, self->all_held_are_floats);
  if (status == 0 && more) status = take_slots(self, more, are_floats);
  if (status == 0) status = launch(self);
  self->table.count = self->held_elements = 0;
  self->all_held_are_floats = 1;
  Py_CLEAR(self->waiting);
  return PyList_SetSlice(self->held, 0, PY_SSIZE_T_MAX, NULL) < 0 ? -1 : status;
}

static int add_large(Queue* self, PyObject* tensor, int is_float, uint64_t elements, int may_wait) {
  if (PyList_GET_SIZE(self->held) && flush_with(self, NULL, 0) < 0) return -1;
  Run run = {0, elements, F32};
  const int puts_off = may_wait && !self->waiting ? describe(self, tensor, is_float, &run) : 0;
  if (puts_off < 0) return -1;
  if (puts_off) {
    self->behind = run;
    self->behind_slot = PyList_GET_SIZE(self->kinds);
    Py_INCREF(self->waiting = tensor);
    return append_new(self->kinds, PyLong_FromLong(NOT_MEASURED));
  }
  const uint64_t queued = self->table.count;
  if (take_slot(self, tensor, is_float, elements) < 0) return -1;
  if (self->table.count == queued) return flush_with(self, NULL, 0);  // it went the slow way, and cannot stand guard
  if (launch(self) < 0) return -1;
  self->riding = self->waiting;
  self->waiting = NULL;
  return self->riding ? add_entry(self, &self->behind, self->behind_slot, 1) : 0;
}

static int has_begun(Queue* self) {
  if (!self->kinds) PyErr_SetString(PyExc_RuntimeError, "the queue has no scanner");
  return self->kinds != NULL;
}

static PyObject* none_unless_failed(int status) {
  if (status < 0) return NULL;
  Py_RETURN_NONE;
}

static PyObject* add_tensor(Queue* self, PyObject* const* args, Py_ssize_t count, int may_wait) {
  if (count < 1 || count > 2) return PyErr_Format(PyExc_TypeError, "add takes a tensor, and whether it is of floats");
  if (!has_begun(self)) return NULL;
  const int is_float = count == 2 && args[1] == Py_True;
  if (self->launcher == Py_None) return none_unless_failed(take_slot(self, args[0], is_float, 0));
  uint64_t elements;
  if (count_elements(args[0], &elements) < 0) return NULL;
  if (elements > HOLD_ELEMENTS) return none_unless_failed(add_large(self, args[0], is_float, elements, may_wait));
  if (PyList_Append(self->held, args[0]) < 0) return NULL;
  self->all_held_are_floats &= is_float;
  self->held_elements += elements;
  return none_unless_failed(self->held_elements > HOLD_ELEMENTS ? flush_with(self, NULL, 0) : 0);
}

static PyObject* add(Queue* self, PyObject* const* args, Py_ssize_t count) { return add_tensor(self, args, count, 0); }

static PyObject* add_behind(Queue* self, PyObject* const* args, Py_ssize_t count) {
  return add_tensor(self, args, count, 1);
}

static PyObject* add_all(Queue* self, PyObject* args, PyObject* keywords) {
  static char* names[] = {"tensors", "floats", NULL};
  PyObject* given;
  int are_floats = 0;
  if (!PyArg_ParseTupleAndKeywords(args, keywords, "O|p", names, &given, &are_floats) || !has_begun(self)) return NULL;
  PyObject* tensors = PySequence_List(given);
  const int status = tensors ? flush_with(self, tensors, are_floats) : -1;
  Py_XDECREF(tensors);
  return none_unless_failed(status);
}

static PyObject* flush(Queue* self, PyObject* unused) {
  return has_begun(self) ? none_unless_failed(flush_with(self, NULL, 0)) : NULL;
}

static int let_go(Queue* self) {
  Py_CLEAR(self->slowly);
  Py_CLEAR(self->kinds);
  Py_CLEAR(self->held);
  Py_CLEAR(self->peaks);
  Py_CLEAR(self->scalars);
  Py_CLEAR(self->bad);
  Py_CLEAR(self->waiting);
  Py_CLEAR(self->riding);
  self->table.count = self->held_elements = 0;
  self->all_held_are_floats = 1;
  return 0;
}

static PyObject* begin(Queue* self, PyObject* args) {
  PyObject *slowly, *kinds, *held, *peaks, *scalars, *bad;
  if (!PyArg_ParseTuple(args, "OO!O!O!O!O!", &slowly, &PyList_Type, &kinds, &PyList_Type, &held, &PyList_Type, &peaks,
                        &PyList_Type, &scalars, &PyDict_Type, &bad)) {
    return NULL;
  }
  let_go(self);
  Py_INCREF(self->slowly = slowly);
  Py_INCREF(self->kinds = kinds);
  Py_INCREF(self->held = held);
  Py_INCREF(self->peaks = peaks);
  Py_INCREF(self->scalars = scalars);
  Py_INCREF(self->bad = bad);
  Py_RETURN_NONE;
}

// Returns the launches since the last time.
static PyObject* end(Queue* self, PyObject* unused) {
  const uint64_t launches = self->launches;
  self->launches = 0;
  let_go(self);
  return PyLong_FromUnsignedLongLong(launches);
}

static PyObject* new_queue(PyTypeObject* type, PyObject* args, PyObject* keywords) {
  PyObject *kind_of, *is_here, *launcher = Py_None;
  unsigned long long launch_kernel = 0, pointer_attribute = 0, scan_few = 0, scan_many = 0;
  int device = 0;
  if (!PyArg_ParseTuple(args, "OO|O(iKKKK)", &kind_of, &is_here, &launcher, &device, &launch_kernel, &pointer_attribute,
                        &scan_few, &scan_many)) {
    return NULL;
  }
  Queue* self = (Queue*)type->tp_alloc(type, 0);
  if (!self) return NULL;
  Py_INCREF(self->kind_of = kind_of);
  Py_INCREF(self->is_here = is_here);
  Py_INCREF(self->launcher = launcher);
  self->launch_kernel = (LaunchKernel)(uintptr_t)launch_kernel;
  self->pointer_attribute = (PointerAttribute)(uintptr_t)pointer_attribute;
  self->scan_few = (void*)(uintptr_t)scan_few;
  self->scan_many = (void*)(uintptr_t)scan_many;
  self->device = device;
  memset(self->kind_by_type, NOT_ASKED, sizeof self->kind_by_type);
  return (PyObject*)self;
}

static int traverse(Queue* self, visitproc visit, void* arg) {
  PyObject* held[] = {self->kind_of, self->is_here, self->launcher, self->slowly, self->kinds,  self->held,
                      self->peaks,   self->scalars, self->bad,      self->waiting, self->riding};
  for (size_t index = 0; index < sizeof held / sizeof *held; ++index) Py_VISIT(held[index]);
  return 0;
}

static void dealloc(Queue* self) {
  PyObject_GC_UnTrack(self);
  let_go(self);
  Py_XDECREF(self->kind_of);
  Py_XDECREF(self->is_here);
  Py_XDECREF(self->launcher);
  Py_TYPE(self)->tp_free(self);
}

static PyMethodDef methods[] = {
    {"begin", (PyCFunction)begin, METH_VARARGS, NULL},
    {"end", (PyCFunction)end, METH_NOARGS, NULL},
    {"add", (PyCFunction)(void (*)(void))add, METH_FASTCALL, NULL},
    {"add_behind", (PyCFunction)(void (*)(void))add_behind, METH_FASTCALL, NULL},
    {"add_all", (PyCFunction)(void (*)(void))add_all, METH_VARARGS | METH_KEYWORDS, NULL},
    {"flush", (PyCFunction)flush, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

PyTypeObject QueueType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "nanwatch.native.Queue",
    .tp_basicsize = sizeof(Queue),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = new_queue,
    .tp_dealloc = (destructor)dealloc,
    .tp_traverse = (traverseproc)traverse,
    .tp_clear = (inquiry)let_go,
    .tp_methods = methods,
};
