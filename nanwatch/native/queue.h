// Declares the state that queue.c and launches.c share.
#ifndef NANWATCH_QUEUE_H
#define NANWATCH_QUEUE_H

#include "native.h"

#ifdef __GNUC__
#pragma GCC visibility push(hidden)
#endif

// The most entries that one launch takes, as in kernel.cu.
enum {
  MANY = 168
};

// Describes one tensor to scan. It mirrors `Entry` in kernel.cu.
typedef struct {
  uint64_t address;
  uint64_t meta;
  uint32_t end_block;
  uint32_t index;
} TableEntry;

// Holds the parameters of one launch. It mirrors `Table` in kernel.cu.
typedef struct {
  uint64_t results;
  uint64_t count;
  TableEntry entries[MANY];
} Table;

// Says where launches go. It mirrors `LaunchTarget` in scan/launcher.py.
typedef struct {
  unsigned long long results;
  unsigned long long capacity;
  unsigned long long stream;
  unsigned long long mirror;
} LaunchTarget;

// Holds what Launcher.entry_points returns, in that order.
typedef struct {
  int device;

  // The driver's functions.
  unsigned long long launch_kernel;
  unsigned long long pointer_attributes;
  unsigned long long record_event;
  unsigned long long query_event;
  unsigned long long wait_for_event;

  // The kernels.
  unsigned long long scan_few;
  unsigned long long scan_many;
  unsigned long long finish;

  unsigned long long event;  // marks the end of the last request
  unsigned long long flag;   // the address of the flag on the device
} EntryPoints;

typedef struct {
  PyObject_HEAD

  // These are attributes of the scanner, which its Python code uses too.
  PyObject* kinds;
  PyObject* pending;
  Py_ssize_t pending_elements;
  PyObject* peaks;
  PyObject* scalars;
  PyObject* bad;
  char all_are_here;

  // These are used only on a GPU.
  PyObject* launcher;  // NULL on the CPU
  PyObject* deferred;  // the tensor whose scan has been put off, or NULL
  Py_ssize_t deferred_index;
  int is_covered;  // whether the next tensor covers the deferred one
  EntryPoints cuda;
  PyObject* target_tuple;  // the launcher's `LaunchTarget`, from which `target` was filled in
  LaunchTarget target;
  Py_ssize_t requested;  // how many results the last request asked for
  Table table;           // the scans that wait for a launch
} Queue;

// launches.c
int is_on_card(Queue* self, uint64_t address);
int add_entry(Queue* self, const Extent* extent, Py_ssize_t index, int is_covered);
int launch_table(Queue* self);

// queue.c
int is_initialised(Queue* self);
int add_reading(PyObject* peaks, PyObject* scalars, PyObject* bad, const Reading* reading);

#ifdef __GNUC__
#pragma GCC visibility pop
#endif
#endif
