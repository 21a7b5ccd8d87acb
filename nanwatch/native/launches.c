// The twins of Launcher.add, flush, request and collect in scan/launcher.py, into the same launcher's slots.
// A call of the driver that fails is made again by the launcher, which enters the device's context or raises.
#include "queue.h"

#ifdef _WIN32
#define CUDA_CALL __stdcall
#else
#define CUDA_CALL
#endif

// These mirror kernel.cu and launcher.py.
enum { THREADS = 256, BLOCK_BYTES = 32768, FEW = 8, GUARDED = 4, FLAG_BITS = 3, GUARDED_BLOCKS = 128 };

enum { DEVICE_ORDINAL = 9 };  // the driver's number for that attribute of a pointer

typedef struct {
  unsigned long long slots, capacity, stream, mirror;
} Target;

typedef int(CUDA_CALL* LaunchKernel)(uintptr_t, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                                     uintptr_t, void**, void**);
typedef int(CUDA_CALL* PointerAttribute)(void*, int, uint64_t);
typedef int(CUDA_CALL* RecordEvent)(uintptr_t, uintptr_t);
typedef int(CUDA_CALL* AskEvent)(uintptr_t);

PyObject* connect_launcher(Queue* self, PyObject* args) {
  PyObject* launcher;
  EntryPoints* cuda = &self->cuda;
  if (!PyArg_ParseTuple(args, "O(iKKKKKKKKKK)", &launcher, &cuda->device, &cuda->launch_kernel,
                        &cuda->pointer_attribute, &cuda->record_event, &cuda->query_event, &cuda->wait_for_event,
                        &cuda->scan_few, &cuda->scan_many, &cuda->finish, &cuda->event, &cuda->flag)) {
    return NULL;
  }
  return none_unless_failed(put(&self->launcher, new_reference(launcher)));
}

int is_on_card(Queue* self, uint64_t address) {
  int device = -1;
  const PointerAttribute ask = (PointerAttribute)(uintptr_t)self->cuda.pointer_attribute;
  return ask(&device, DEVICE_ORDINAL, address) == 0 && device == self->cuda.device;
}

static int count_in_tally(PyObject* key) {
  PyObject* count = PyDict_GetItem(shared.tally, key);
  PyObject* more = PyLong_FromSsize_t(count ? PyLong_AsSsize_t(count) + 1 : 1);
  const int status = more ? PyDict_SetItem(shared.tally, key, more) : -1;
  Py_XDECREF(more);
  return status;
}

// Consumes Launcher.target, which is None when it must be worked out again. Gives 0 then.
static int read_target(PyObject* tuple, Target* target) {
  int status = tuple ? tuple != Py_None : -1;
  if (status > 0 &&
      !PyArg_ParseTuple(tuple, "KKKK", &target->slots, &target->capacity, &target->stream, &target->mirror)) {
    status = -1;
  }
  Py_XDECREF(tuple);
  return status;
}

static int find_target(Queue* self, Target* target) {
  const Py_ssize_t slots = PyList_GET_SIZE(self->kinds) + 1;
  const int status = read_target(PyObject_GetAttr(self->launcher, name.target), target);
  if (status < 0 || (status && target->capacity > (uint64_t)slots)) return status;
  return read_target(PyObject_CallMethod(self->launcher, "retarget", "n", slots), target);
}

static int launch(Queue* self, unsigned long long kernel, unsigned blocks, const Target* target, void* argument) {
  const LaunchKernel launch_kernel = (LaunchKernel)(uintptr_t)self->cuda.launch_kernel;
  void* parameters[] = {argument};
  if (launch_kernel((uintptr_t)kernel, blocks, 1, 1, THREADS, 1, 1, 0, (uintptr_t)target->stream, parameters, NULL)) {
    const unsigned long long address = (uintptr_t)parameters;
    if (truth_of(PyObject_CallMethod(self->launcher, "launch_in_context", "KIK", kernel, blocks, address)) < 0) {
      return -1;
    }
  }
  return count_in_tally(name.launches);
}

int launch_table(Queue* self) {
  Table* table = &self->table;
  if (!table->count) return 0;
  Target target;
  int status = find_target(self, &target);
  if (status >= 0) {
    table->target = target.slots;
    const unsigned blocks = table->entries[table->count - 1].end_block;
    status = launch(self, table->count <= FEW ? self->cuda.scan_few : self->cuda.scan_many, blocks, &target, table);
  }
  table->count = 0;
  Py_CLEAR(self->riding);
  return status;
}

int add_entry(Queue* self, const Run* run, Py_ssize_t slot, int is_guarded) {
  Table* table = &self->table;
  if (table->count == MANY && launch_table(self) < 0) return -1;
  uint64_t blocks = (run->elements * width_of(run->kind) + BLOCK_BYTES - 1) / BLOCK_BYTES;
  if (is_guarded && blocks > GUARDED_BLOCKS) blocks = GUARDED_BLOCKS;
  TableEntry* entry = &table->entries[table->count];
  entry->address = run->address;
  entry->meta = run->elements << FLAG_BITS | (uint64_t)run->kind | (is_guarded ? GUARDED : 0);
  entry->end_block = (uint32_t)blocks + (table->count ? entry[-1].end_block : 0);
  entry->slot = (uint32_t)slot;
  ++table->count;
  return 0;
}

static int is_connected(Queue* self) {
  if (!self->launcher) PyErr_SetString(PyExc_RuntimeError, "the queue has no launcher");
  return self->launcher && has_begun(self);
}

PyObject* request_slots(Queue* self, PyObject* guard_from) {
  Target target;
  const Py_ssize_t first_guarded = PyLong_AsSsize_t(guard_from);
  if (PyErr_Occurred() || !is_connected(self) || find_target(self, &target) < 0) return NULL;
  const int has_left_a_stream = truth_of(PyObject_GetAttr(self->launcher, name.elsewhere));
  if (has_left_a_stream < 0 || (has_left_a_stream && truth_of(call_method(self->launcher, name.join_streams)) < 0)) {
    return NULL;
  }
  uint64_t finish[] = {target.slots, target.mirror, PyList_GET_SIZE(self->kinds), first_guarded, self->cuda.flag};
  if (launch(self, self->cuda.finish, 1, &target, finish) < 0) return NULL;
  self->mirror = target.mirror;
  self->requested = PyList_GET_SIZE(self->kinds);
  const RecordEvent record = (RecordEvent)(uintptr_t)self->cuda.record_event;
  if (record((uintptr_t)self->cuda.event, (uintptr_t)target.stream)) return call_method(self->launcher, name.mark_end);
  Py_RETURN_NONE;
}

static int wait_for_slots(Queue* self) {
  const uintptr_t event = (uintptr_t)self->cuda.event;
  if (((AskEvent)(uintptr_t)self->cuda.query_event)(event) == 0) return 0;
  PyThreadState* thread = PyEval_SaveThread();
  const int has_failed = ((AskEvent)(uintptr_t)self->cuda.wait_for_event)(event);
  PyEval_RestoreThread(thread);
  return has_failed ? truth_of(call_method(self->launcher, name.wait)) : count_in_tally(name.waits);
}

PyObject* collect_slots(Queue* self, PyObject* unused) {
  if (!is_connected(self)) return NULL;
  const Py_ssize_t count = PyList_GET_SIZE(self->kinds);
  if (count > self->requested) return PyErr_Format(PyExc_RuntimeError, "these slots have not been requested");
  PyObject *peaks = PyList_New(0), *scalars = PyList_New(0), *bad = PyDict_New(), *results = NULL;
  int status = peaks && scalars && bad ? wait_for_slots(self) : -1;
  const Reading* slots = (const Reading*)(uintptr_t)self->mirror;
  for (Py_ssize_t slot = 0; status >= 0 && slot < count; ++slot) {
    status = add_reading(peaks, scalars, bad, &slots[slot]);
  }
  if (status >= 0) results = PyTuple_Pack(3, peaks, scalars, bad);
  Py_XDECREF(peaks);
  Py_XDECREF(scalars);
  Py_XDECREF(bad);
  return results;
}
