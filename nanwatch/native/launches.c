// The twins of Launcher.add, flush, request, ready and collect in scan/launcher.py, into the same launcher's slots.
// A call of the driver that fails is made again by the launcher, which enters the device's context or raises.
#include "queue.h"

#ifdef _WIN32
#define CUDA_CALL __stdcall
#else
#define CUDA_CALL
#endif

// These mirror kernel.cu and launcher.py.
enum { THREADS = 256, BLOCK_BYTES = 32768, FEW = 8, GUARDED = 4, FLAG_BITS = 3, GUARDED_BLOCKS = 128 };

enum { MEMORY_TYPE = 2, DEVICE_MEMORY = 2, DEVICE_ORDINAL = 9, NOT_READY = 600 };  // the driver's numbers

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

// Pinned memory of the host has a device ordinal too, so the type of the memory is asked for as well.
int is_on_card(Queue* self, uint64_t address) {
  int device = -1;
  int type = 0;
  const PointerAttribute ask = (PointerAttribute)(uintptr_t)self->cuda.pointer_attribute;
  if (ask(&type, MEMORY_TYPE, address) != 0 || type != DEVICE_MEMORY) return 0;
  return ask(&device, DEVICE_ORDINAL, address) == 0 && device == self->cuda.device;
}

static int count_in_tally(PyObject* key) {
  PyObject* count = PyDict_GetItem(shared.tally, key);
  PyObject* more = PyLong_FromSsize_t(count ? PyLong_AsSsize_t(count) + 1 : 1);
  const int status = more ? PyDict_SetItem(shared.tally, key, more) : -1;
  Py_XDECREF(more);
  return status;
}

// Launcher.target is None when it must be worked out again. `self->target` holds its numbers.
static int find_target(Queue* self) {
  const Py_ssize_t slots = PyList_GET_SIZE(self->kinds) + 1;
  Target* target = &self->target;
  PyObject* found = PyObject_GetAttr(self->launcher, name.target);
  if (!found) return -1;
  const int is_as_before = found == self->target_tuple && target->capacity > (uint64_t)slots;
  Py_DECREF(found);
  if (is_as_before) return 0;
  if (put(&self->target_tuple, PyObject_CallMethod(self->launcher, "retarget", "n", slots)) < 0) return -1;
  if (PyArg_ParseTuple(self->target_tuple, "KKKK", &target->slots, &target->capacity, &target->stream, &target->mirror)) {
    return 0;
  }
  Py_CLEAR(self->target_tuple);
  return -1;
}

static int launch(Queue* self, unsigned long long kernel, unsigned blocks, void* argument) {
  const LaunchKernel launch_kernel = (LaunchKernel)(uintptr_t)self->cuda.launch_kernel;
  void* parameters[] = {argument};
  if (launch_kernel((uintptr_t)kernel, blocks, 1, 1, THREADS, 1, 1, 0, (uintptr_t)self->target.stream, parameters, NULL)) {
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
  int status = find_target(self);
  if (status >= 0) {
    table->target = self->target.slots;
    const unsigned blocks = table->entries[table->count - 1].end_block;
    status = launch(self, table->count <= FEW ? self->cuda.scan_few : self->cuda.scan_many, blocks, table);
  }
  table->count = 0;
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
  const Py_ssize_t first_guarded = PyLong_AsSsize_t(guard_from);
  if (PyErr_Occurred() || !is_connected(self) || find_target(self) < 0) return NULL;
  const int has_left_a_stream = truth_of(PyObject_GetAttr(self->launcher, name.elsewhere));
  if (has_left_a_stream < 0 || (has_left_a_stream && truth_of(call_method(self->launcher, name.join_streams)) < 0)) {
    return NULL;
  }
  const Target target = self->target;
  self->requested = PyList_GET_SIZE(self->kinds);
  uint64_t finish[] = {target.slots, target.mirror, self->requested, first_guarded, self->cuda.flag};
  if (launch(self, self->cuda.finish, 1, finish) < 0) return NULL;
  const RecordEvent record = (RecordEvent)(uintptr_t)self->cuda.record_event;
  if (record((uintptr_t)self->cuda.event, (uintptr_t)target.stream)) return call_method(self->launcher, name.mark_end);
  Py_RETURN_NONE;
}

static int query_event(Queue* self) { return ((AskEvent)(uintptr_t)self->cuda.query_event)((uintptr_t)self->cuda.event); }

PyObject* has_slots(Queue* self, PyObject* unused) {
  return is_connected(self) ? PyBool_FromLong(query_event(self) != NOT_READY) : NULL;
}

static int wait_for_slots(Queue* self) {
  if (query_event(self) == 0) return 0;
  PyThreadState* thread = PyEval_SaveThread();
  const int has_failed = ((AskEvent)(uintptr_t)self->cuda.wait_for_event)((uintptr_t)self->cuda.event);
  PyEval_RestoreThread(thread);
  return has_failed ? truth_of(call_method(self->launcher, name.wait)) : count_in_tally(name.waits);
}

PyObject* collect_slots(Queue* self, PyObject* unused) {
  if (!is_connected(self)) return NULL;
  const Py_ssize_t count = PyList_GET_SIZE(self->kinds);
  if (count > self->requested) return PyErr_Format(PyExc_RuntimeError, "these slots have not been requested");
  PyObject *peaks = PyList_New(0), *scalars = PyList_New(0), *bad = PyDict_New(), *results = NULL;
  int status = peaks && scalars && bad ? wait_for_slots(self) : -1;
  const Reading* slots = (const Reading*)(uintptr_t)self->target.mirror;
  for (Py_ssize_t slot = 0; status >= 0 && slot < count; ++slot) {
    status = add_reading(peaks, scalars, bad, &slots[slot]);
  }
  if (status >= 0) results = PyTuple_Pack(3, peaks, scalars, bad);
  Py_XDECREF(peaks);
  Py_XDECREF(scalars);
  Py_XDECREF(bad);
  return results;
}
