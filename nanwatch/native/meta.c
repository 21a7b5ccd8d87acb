// Reads a dense tensor's type, shape, strides, address and place where Paddle keeps them, since to ask for them costs
// more than to scan a small tensor. Nothing is read so until framework/meta.py has found them there.
#include "native.h"

enum { MAX_RANK = 9, KINDS = F64 + 1 };
enum { CPU = 1, GPU = 2 };  // Paddle's types of device

typedef struct {
  int64_t values[MAX_RANK];
  int rank;
} Axes;

typedef struct {
  char unused_flags[2];
  Axes shape;
  int type, unused_layout;
  void* unused_words[3];
  size_t offset;
  Axes strides;
} Meta;

// How a phi::Place begins.
typedef struct {
  uint8_t device, type, unused[6];
} Place;

// How a phi::Allocation begins. From Paddle 3 a subclass may work these out in another way, so only the probes' classes
// are read: those of the CPU's and the GPUs' ordinary memory.
typedef struct {
  uintptr_t class, address;
  size_t size;
  void* unused_deleter;
  Place places[2];  // one of these is it, by Paddle's version
} Allocation;

// How a phi::DenseTensor begins. A Tensor's first word points to one, or to an object of another class, or is NULL.
typedef struct {
  uintptr_t class;
  char unused_number;
  Meta meta;
  const Allocation* memory;
} DenseTensor;

static uintptr_t dense_class, memory_class_on[GPU + 1];  // 0 until they are trusted
static int type_by_kind[KINDS], place_at;

static const DenseTensor* body_of(PyObject* tensor) {
  return PyObject_TypeCheck(tensor, (PyTypeObject*)shared.Tensor) ? *(const DenseTensor**)(tensor + 1) : NULL;
}

static int has_rank(const Axes* axes) { return 0 <= axes->rank && axes->rank <= MAX_RANK; }

static const Meta* meta_of(PyObject* tensor) {
  const DenseTensor* body = dense_class ? body_of(tensor) : NULL;
  return body && body->class == dense_class && has_rank(&body->meta.shape) ? &body->meta : NULL;
}

Py_ssize_t elements_by_meta(PyObject* tensor) {
  const Meta* meta = meta_of(tensor);
  if (!meta) return -1;
  Py_ssize_t elements = 1;
  for (int axis = 0; axis < meta->shape.rank; ++axis) {
    elements = meta->shape.values[axis] > 0 ? elements * meta->shape.values[axis] : 0;
  }
  return elements;
}

static int is_contiguous(const Meta* meta) {
  if (meta->strides.rank != meta->shape.rank) return 0;
  int64_t stride = 1;
  for (int axis = meta->shape.rank - 1; axis >= 0; --axis) {
    if (meta->strides.values[axis] != stride) return 0;
    stride *= meta->shape.values[axis];
  }
  return 1;
}

int kind_by_meta(PyObject* tensor) {
  const Meta* meta = meta_of(tensor);
  if (!meta || !is_contiguous(meta)) return NOT_MEASURED;
  for (int kind = 0; kind < KINDS; ++kind) {
    if (type_by_kind[kind] == meta->type) return kind;
  }
  return NOT_MEASURED;
}

int run_by_meta(PyObject* tensor, Run* run) {
  run->kind = memory_class_on[CPU] ? kind_by_meta(tensor) : NOT_MEASURED;
  if (run->kind == NOT_MEASURED) return 0;
  const DenseTensor* body = body_of(tensor);
  const Allocation* memory = body->memory;
  if (!memory || !memory->address) return 0;
  const Place place = memory->places[place_at];
  if (place.type > GPU || memory->class != memory_class_on[place.type]) return 0;
  run->place = place.type << 8 | place.device;
  run->address = memory->address + body->meta.offset;
  run->elements = elements_by_meta(tensor);
  return run->elements && body->meta.offset + run->elements * width_of(run->kind) <= memory->size;
}

static PyObject* as_list(const Axes* axes) {
  PyObject* list = PyList_New(0);
  for (int axis = 0; list && has_rank(axes) && axis < axes->rank; ++axis) {
    if (append_new(list, PyLong_FromLongLong(axes->values[axis])) < 0) Py_CLEAR(list);
  }
  return list;
}

// read_meta(probe): its class, type, shape, strides, offset and allocation, if Paddle's layout is the one above.
static PyObject* read_meta(PyObject* module, PyObject* probe) {
  const DenseTensor* body = body_of(probe);
  if (!body) return PyErr_Format(PyExc_TypeError, "a probe must be a dense tensor");
  const Meta* meta = &body->meta;
  return Py_BuildValue("KiNNnN", (unsigned long long)body->class, meta->type, as_list(&meta->shape),
                       as_list(&meta->strides), (Py_ssize_t)meta->offset, PyLong_FromVoidPtr((void*)body->memory));
}

// trust_meta(class, types by kind). No allocation is trusted until `trust_memory` has been called.
static PyObject* trust_meta(PyObject* module, PyObject* args) {
  unsigned long long class;
  int* types = type_by_kind;
  if (!PyArg_ParseTuple(args, "K(iiii)", &class, &types[F16], &types[BF16], &types[F32], &types[F64])) return NULL;
  dense_class = (uintptr_t)class;
  memory_class_on[CPU] = memory_class_on[GPU] = 0;
  Py_RETURN_NONE;
}

// trust_memory(whether on a GPU, class of allocation, whether its place is the second)
static PyObject* trust_memory(PyObject* module, PyObject* args) {
  unsigned long long class;
  int is_on_gpu;
  if (!PyArg_ParseTuple(args, "pKp", &is_on_gpu, &class, &place_at)) return NULL;
  memory_class_on[is_on_gpu ? GPU : CPU] = (uintptr_t)class;
  Py_RETURN_NONE;
}

PyMethodDef meta_functions[] = {
    {"read_meta", read_meta, METH_O, NULL},
    {"trust_meta", trust_meta, METH_VARARGS, NULL},
    {"trust_memory", trust_memory, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
