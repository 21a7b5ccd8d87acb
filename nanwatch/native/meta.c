// Reads a dense tensor's type, shape, strides, address, place and gradient where Paddle keeps them, since to ask for
// them costs more than to scan a small tensor. Nothing is read so until framework/meta.py has found them there.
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

// How a phi::DenseTensor begins.
typedef struct {
  uintptr_t class;
  char unused_number;
  Meta meta;
  const Allocation* memory;
} DenseTensor;

// How a paddle::Tensor begins. A Python Tensor holds one.
typedef struct {
  const DenseTensor* body;  // or an object of another class, or NULL
  void* unused_owner;
  const struct Autograd* autograd;  // likewise
} Handle;

// How an egr::AutogradMeta begins.
typedef struct Autograd {
  uintptr_t class;
  const Handle* gradient;
} Autograd;

static uintptr_t dense_class, autograd_class, memory_class_on[GPU + 1];  // 0 until they are trusted
static int type_by_kind[KINDS], place_at;

static const Handle* handle_of(PyObject* tensor) {
  static const Handle empty = {NULL, NULL, NULL};
  return PyObject_TypeCheck(tensor, (PyTypeObject*)shared.Tensor) ? (const Handle*)(tensor + 1) : &empty;
}

static int has_rank(const Axes* axes) { return 0 <= axes->rank && axes->rank <= MAX_RANK; }

// These two give NULL unless it is dense.
static const DenseTensor* body_in(const Handle* handle) {
  const DenseTensor* body = dense_class ? handle->body : NULL;
  return body && body->class == dense_class && has_rank(&body->meta.shape) ? body : NULL;
}

static const DenseTensor* gradient_in(const Handle* handle) {
  const Autograd* autograd = autograd_class ? handle->autograd : NULL;
  return autograd && autograd->class == autograd_class && autograd->gradient ? body_in(autograd->gradient) : NULL;
}

// NULL unless it has elements in the ordinary memory of the CPU or a GPU.
static const Allocation* memory_of(const DenseTensor* body) {
  const Allocation* memory = body && memory_class_on[CPU] ? body->memory : NULL;
  if (!memory || !memory->address) return NULL;
  const uint8_t type = memory->places[place_at].type;
  return type <= GPU && memory->class == memory_class_on[type] ? memory : NULL;
}

static Py_ssize_t count_elements(const Axes* shape) {
  Py_ssize_t elements = 1;
  for (int axis = 0; axis < shape->rank; ++axis) {
    elements = shape->values[axis] > 0 ? elements * shape->values[axis] : 0;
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

static int kind_in(const DenseTensor* body) {
  if (!body || !is_contiguous(&body->meta)) return NOT_MEASURED;
  for (int kind = 0; kind < KINDS; ++kind) {
    if (type_by_kind[kind] == body->meta.type) return kind;
  }
  return NOT_MEASURED;
}

static int run_in(const DenseTensor* body, Run* run) {
  const Allocation* memory = memory_of(body);
  run->kind = memory ? kind_in(body) : NOT_MEASURED;
  if (run->kind == NOT_MEASURED) return 0;
  const Place place = memory->places[place_at];
  run->place = place.type << 8 | place.device;
  run->address = memory->address + body->meta.offset;
  run->elements = count_elements(&body->meta.shape);
  return run->elements && body->meta.offset + run->elements * width_of(run->kind) <= memory->size;
}

Py_ssize_t elements_by_meta(PyObject* tensor) {
  const DenseTensor* body = body_in(handle_of(tensor));
  return body ? count_elements(&body->meta.shape) : -1;
}

int kind_by_meta(PyObject* tensor) { return kind_in(body_in(handle_of(tensor))); }

int run_by_meta(PyObject* tensor, Run* run) { return run_in(body_in(handle_of(tensor)), run); }

int gradient_by_meta(PyObject* parameter, Run* run) { return run_in(gradient_in(handle_of(parameter)), run); }

// have_dense_gradients(list of parameters). False also where that cannot be told from here.
static PyObject* have_dense_gradients(PyObject* module, PyObject* parameters) {
  if (!PyList_Check(parameters)) return PyErr_Format(PyExc_TypeError, "a list is needed");
  Py_ssize_t index = 0;
  while (index < PyList_GET_SIZE(parameters) && memory_of(gradient_in(handle_of(PyList_GET_ITEM(parameters, index))))) {
    ++index;
  }
  return PyBool_FromLong(index == PyList_GET_SIZE(parameters));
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
  const DenseTensor* body = handle_of(probe)->body;
  if (!body) return PyErr_Format(PyExc_TypeError, "a probe must be a dense tensor");
  const Meta* meta = &body->meta;
  return Py_BuildValue("KiNNnN", (unsigned long long)body->class, meta->type, as_list(&meta->shape),
                       as_list(&meta->strides), (Py_ssize_t)meta->offset, PyLong_FromVoidPtr((void*)body->memory));
}

// trust_meta(class, types by kind). No allocation or gradient is trusted until the functions below have been called.
static PyObject* trust_meta(PyObject* module, PyObject* args) {
  unsigned long long class;
  int* types = type_by_kind;
  if (!PyArg_ParseTuple(args, "K(iiii)", &class, &types[F16], &types[BF16], &types[F32], &types[F64])) return NULL;
  dense_class = (uintptr_t)class;
  autograd_class = memory_class_on[CPU] = memory_class_on[GPU] = 0;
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

// trust_gradients(class of autograd meta)
static PyObject* trust_gradients(PyObject* module, PyObject* class) {
  autograd_class = (uintptr_t)PyLong_AsVoidPtr(class);
  return PyErr_Occurred() ? NULL : new_reference(Py_None);
}

PyMethodDef meta_functions[] = {
    {"have_dense_gradients", have_dense_gradients, METH_O, NULL},
    {"read_meta", read_meta, METH_O, NULL},
    {"trust_meta", trust_meta, METH_VARARGS, NULL},
    {"trust_memory", trust_memory, METH_VARARGS, NULL},
    {"trust_gradients", trust_gradients, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};
