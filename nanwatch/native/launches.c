// Defines CudaQueue, a Queue with the twins of Launcher.add, flush, request, ready and collect in scan/launcher.py.
//
// They use the same results on the device as the launcher does. If a call of the driver fails here, the launcher makes
// it again in the device's context, and raises if it fails there too.
#include "queue.h"

#ifdef _WIN32
#define CUDA_CALL __stdcall
#else
#define CUDA_CALL
#endif

// These mirror scan/launcher.py.
enum {
  THREADS = 256,
  BLOCK_BYTES = 32768,
  FEW = 8,
  COVERED = 4,
  FLAG_BITS = 3,
  COVERED_BLOCKS = 128,
};

// These are the driver's own numbers.
enum {
  MEMORY_TYPE = 2,
  DEVICE_MEMORY = 2,
  DEVICE_ORDINAL = 9,
  NOT_READY = 600,
};

typedef int(CUDA_CALL* LaunchKernel)(uintptr_t, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                                     uintptr_t, void**, void**);
typedef int(CUDA_CALL* PointerAttributes)(unsigned, int*, void**, uint64_t);
typedef int(CUDA_CALL* RecordEvent)(uintptr_t, uintptr_t);
typedef int(CUDA_CALL* AskEvent)(uintptr_t);

// Implements connect(launcher, entry_points), after which the queue scans on the launcher's GPU.
static PyObject* connect_launcher(Queue* self, PyObject* args) {
  PyObject* launcher;
  EntryPoints* cuda = &self->cuda;
  if (!PyArg_ParseTuple(args, "O(iKKKKKKKKKK)", &launcher, &cuda->device, &cuda->launch_kernel,
                        &cuda->pointer_attributes, &cuda->record_event, &cuda->query_event, &cuda->wait_for_event,
                        &cuda->scan_few, &cuda->scan_many, &cuda->finish, &cuda->event, &cuda->flag)) {
    return NULL;
  }
  return none_unless_failed(put(&self->launcher, new_reference(launcher)));
}

// Returns whether the address is in this GPU's memory. The host's pinned memory has a device ordinal too, so the type
// of the memory is asked for as well.
int is_on_card(Queue* self, uint64_t address) {
  const PointerAttributes ask = (PointerAttributes)(uintptr_t)self->cuda.pointer_attributes;
  int type = 0;
  int device = -1;
  int attributes[] = {MEMORY_TYPE, DEVICE_ORDINAL};
  void* answers[] = {&type, &device};
  const int has_failed = ask(2, attributes, answers, address);
  return !has_failed && type == DEVICE_MEMORY && device == self->cuda.device;
}

// Adds one to an item of `counters` in scan/launcher.py.
static int increment_counter(PyObject* key) {
  Py_ssize_t count = 0;
  PyObject* earlier = PyDict_GetItem(shared.counters, key);
  if (earlier) {
    count = PyLong_AsSsize_t(earlier);
  }
  PyObject* later = PyLong_FromSsize_t(count + 1);
  if (!later) {
    return -1;
  }
  const int status = PyDict_SetItem(shared.counters, key, later);
  Py_DECREF(later);
  return status;
}

// Brings `self->target` up to date. It asks the launcher again if the launcher's target has changed or is too small.
static int find_target(Queue* self) {
  const Py_ssize_t count = PyList_GET_SIZE(self->kinds) + 1;
  LaunchTarget* target = &self->target;
  PyObject* current = PyObject_GetAttr(self->launcher, name.target);
  if (!current) {
    return -1;
  }
  const int is_up_to_date = current == self->target_tuple && target->capacity > (uint64_t)count;
  Py_DECREF(current);
  if (is_up_to_date) {
    return 0;
  }

  if (put(&self->target_tuple, PyObject_CallMethod(self->launcher, "retarget", "n", count)) < 0) {
    return -1;
  }
  if (!PyArg_ParseTuple(self->target_tuple, "KKKK", &target->results, &target->capacity, &target->stream,
                        &target->mirror)) {
    Py_CLEAR(self->target_tuple);
    return -1;
  }
  return 0;
}

// Launches a kernel that takes one parameter, on the target's stream.
static int launch(Queue* self, unsigned long long kernel, unsigned blocks, void* parameter) {
  const LaunchKernel launch_kernel = (LaunchKernel)(uintptr_t)self->cuda.launch_kernel;
  const uintptr_t stream = (uintptr_t)self->target.stream;
  void* parameters[] = {parameter};
  const int has_failed = launch_kernel((uintptr_t)kernel, blocks, 1, 1, THREADS, 1, 1, 0, stream, parameters, NULL);
  if (has_failed) {
    const unsigned long long address = (uintptr_t)parameters;
    if (truth_of(PyObject_CallMethod(self->launcher, "launch_in_context", "KIK", kernel, blocks, address)) < 0) {
      return -1;
    }
  }
  return increment_counter(name.launches);
}

// Launches the scans in the table, and empties it.
int launch_table(Queue* self) {
  Table* table = &self->table;
  if (!table->count) {
    return 0;
  }
  int status = find_target(self);
  if (status >= 0) {
    table->results = self->target.results;
    const unsigned blocks = table->entries[table->count - 1].end_block;
    const unsigned long long kernel = table->count <= FEW ? self->cuda.scan_few : self->cuda.scan_many;
    status = launch(self, kernel, blocks, table);
  }
  table->count = 0;
  return status;
}

// Adds a scan to the table. A full table is launched first.
int add_entry(Queue* self, const Extent* extent, Py_ssize_t index, int is_covered) {
  Table* table = &self->table;
  if (table->count == MANY && launch_table(self) < 0) {
    return -1;
  }

  uint64_t blocks = (extent->elements * width_of(extent->kind) + BLOCK_BYTES - 1) / BLOCK_BYTES;
  uint64_t meta = (extent->elements << FLAG_BITS) | (uint64_t)extent->kind;
  if (is_covered) {
    meta |= COVERED;
    if (blocks > COVERED_BLOCKS) {
      blocks = COVERED_BLOCKS;
    }
  }
  uint32_t first_block = 0;
  if (table->count) {
    first_block = table->entries[table->count - 1].end_block;
  }

  TableEntry* entry = &table->entries[table->count];
  entry->address = extent->address;
  entry->meta = meta;
  entry->end_block = first_block + (uint32_t)blocks;
  entry->index = (uint32_t)index;
  ++table->count;
  return 0;
}

// Returns whether the queue can launch. If not, it sets an error.
static int is_connected(Queue* self) {
  if (!self->launcher) {
    PyErr_SetString(PyExc_RuntimeError, "the queue has no launcher");
    return 0;
  }
  return is_initialised(self);
}

// Calls Launcher.join_streams, if that has anything to do.
static int join_streams(Queue* self) {
  const int has_left_a_stream = truth_of(PyObject_GetAttr(self->launcher, name.other_stream_events));
  if (has_left_a_stream <= 0) {
    return has_left_a_stream;
  }
  return truth_of(call_method(self->launcher, name.join_streams));
}

// Implements CudaScanner._request(flag_from).
static PyObject* request(Queue* self, PyObject* argument) {
  const Py_ssize_t flag_from = PyLong_AsSsize_t(argument);
  if (PyErr_Occurred() || !is_connected(self)) {
    return NULL;
  }
  if (find_target(self) < 0 || join_streams(self) < 0) {
    return NULL;
  }

  const LaunchTarget target = self->target;
  self->requested = PyList_GET_SIZE(self->kinds);
  uint64_t finish[] = {target.results, target.mirror, self->requested, flag_from, self->cuda.flag};
  if (launch(self, self->cuda.finish, 1, finish) < 0) {
    return NULL;
  }

  const RecordEvent record_event = (RecordEvent)(uintptr_t)self->cuda.record_event;
  const int has_failed = record_event((uintptr_t)self->cuda.event, (uintptr_t)target.stream);
  if (has_failed) {
    return call_method(self->launcher, name.mark_end);
  }
  Py_RETURN_NONE;
}

// Returns the driver's status of the last request: 0 if it is done.
static int query_event(Queue* self) {
  const AskEvent query = (AskEvent)(uintptr_t)self->cuda.query_event;
  return query((uintptr_t)self->cuda.event);
}

// Implements CudaScanner.ready().
static PyObject* ready(Queue* self, PyObject* unused) {
  if (!is_connected(self)) {
    return NULL;
  }
  return PyBool_FromLong(query_event(self) != NOT_READY);
}

// Waits for the last request, and lets other threads run in that time.
static int wait_for_results(Queue* self) {
  if (query_event(self) == 0) {
    return 0;
  }
  const AskEvent wait_for_event = (AskEvent)(uintptr_t)self->cuda.wait_for_event;
  PyThreadState* thread = PyEval_SaveThread();
  const int has_failed = wait_for_event((uintptr_t)self->cuda.event);
  PyEval_RestoreThread(thread);
  if (has_failed) {
    return truth_of(call_method(self->launcher, name.wait));
  }
  return increment_counter(name.waits);
}

// Waits for the last request, and adds its first `count` results to the containers of a `Readings`.
static int read_results(Queue* self, Py_ssize_t count, PyObject* peaks, PyObject* scalars, PyObject* bad) {
  if (wait_for_results(self) < 0) {
    return -1;
  }
  const Reading* readings = (const Reading*)(uintptr_t)self->target.mirror;
  for (Py_ssize_t index = 0; index < count; ++index) {
    if (add_reading(peaks, scalars, bad, &readings[index]) < 0) {
      return -1;
    }
  }
  return 0;
}

// Implements CudaScanner._collect().
static PyObject* collect(Queue* self, PyObject* unused) {
  if (!is_connected(self)) {
    return NULL;
  }
  const Py_ssize_t count = PyList_GET_SIZE(self->kinds);
  if (count > self->requested) {
    return PyErr_Format(PyExc_RuntimeError, "these results have not been requested");
  }

  PyObject* peaks = PyList_New(0);
  PyObject* scalars = PyList_New(0);
  PyObject* bad = PyDict_New();
  PyObject* results = NULL;
  if (peaks && scalars && bad && read_results(self, count, peaks, scalars, bad) == 0) {
    results = PyTuple_Pack(3, peaks, scalars, bad);
  }
  Py_XDECREF(peaks);
  Py_XDECREF(scalars);
  Py_XDECREF(bad);
  return results;
}

static PyMethodDef methods[] = {
    {"connect", (PyCFunction)connect_launcher, METH_VARARGS, NULL},
    {"_request", (PyCFunction)request, METH_O, NULL},
    {"ready", (PyCFunction)ready, METH_NOARGS, NULL},
    {"_collect", (PyCFunction)collect, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

// It inherits all else from QueueType, which module.c makes its base.
PyTypeObject CudaQueueType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "nanwatch.native.CudaQueue",
    .tp_basicsize = sizeof(Queue),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_methods = methods,
};
