package chain

import (
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"
)

// link is a plugin in its place in a chain.
type link struct {
	plugin Plugin
	spec   Spec
	// failure is why the plugin is no longer called.
	failure error
	// stepSize is its last valid choice or bound, which stays in force after a failure.
	stepSize Value
}

// wire checks the plugins' declarations and orders them by role, then by need, then by name, so that the order in
// which they were listed never matters.
func wire(plugins []Plugin) ([]*link, error) {
	links := make([]*link, len(plugins))
	for i, p := range plugins {
		if p == nil {
			return nil, fmt.Errorf("plugin %d is nil", i+1)
		}
		links[i] = &link{plugin: p, spec: p.Spec()}
	}
	slices.SortFunc(links, func(a, b *link) int {
		if byRole := a.rank() - b.rank(); byRole != 0 {
			return byRole
		}
		return strings.Compare(a.spec.Name, b.spec.Name)
	})
	if err := checkIdentities(links); err != nil {
		return nil, err
	}
	providers, err := findProviders(links)
	if err != nil {
		return nil, err
	}
	sorter := needSorter{providers: providers, visiting: map[*link]bool{}}
	for _, l := range links {
		if err := sorter.visit(l); err != nil {
			return nil, err
		}
	}
	return sorter.sorted, nil
}

func (l *link) rank() int { return slices.Index(roles, l.spec.Role) }

func checkIdentities(links []*link) error {
	named := map[string]bool{}
	for i, l := range links {
		name, role := l.spec.Name, l.spec.Role
		switch {
		case name == "":
			return errors.New("a plugin has no name")
		case named[name]:
			return fmt.Errorf("two plugins are named %q", name)
		case l.rank() < 0:
			return fmt.Errorf("plugin %q has the role %q; the roles are %v", name, role, roles)
		case (role == BatchScheduler || role == StepScheduler || role == Supervisor) && i > 0 && links[i-1].spec.Role == role:
			return fmt.Errorf("plugins %q and %q are both a %s; a chain has one", links[i-1].spec.Name, name, role)
		case role == Sink && len(l.spec.Provides) > 0:
			return fmt.Errorf("plugin %q is a sink and cannot provide signals", name)
		}
		named[name] = true
	}
	return nil
}

type provider struct {
	link   *link
	signal Signal
}

func findProviders(links []*link) (map[string]provider, error) {
	providers := map[string]provider{}
	for _, l := range links {
		for _, s := range l.spec.Provides {
			if s.Name() == "" {
				return nil, fmt.Errorf("plugin %q provides a signal without a name", l.spec.Name)
			}
			if other, ok := providers[s.Name()]; ok {
				return nil, fmt.Errorf("plugins %q and %q both provide the signal %q", other.link.spec.Name, l.spec.Name, s.Name())
			}
			providers[s.Name()] = provider{l, s}
		}
	}
	return providers, nil
}

type needSorter struct {
	providers map[string]provider
	visiting  map[*link]bool
	sorted    []*link
}

func (n *needSorter) visit(l *link) error {
	if slices.Contains(n.sorted, l) {
		return nil
	}
	name := l.spec.Name
	if n.visiting[l] {
		return fmt.Errorf("plugin %q needs a signal that depends on its own", name)
	}
	n.visiting[l] = true
	for i, s := range slices.Concat(l.spec.Needs, l.spec.Uses) {
		p, ok := n.providers[s.Name()]
		switch {
		case !ok && i < len(l.spec.Needs):
			return fmt.Errorf("plugin %q needs the signal %q, which no plugin provides", name, s.Name())
		case !ok:
			continue
		case reflect.TypeOf(s) != reflect.TypeOf(p.signal):
			return fmt.Errorf("plugin %q reads %q as a %T, but %q provides it as a %T", name, s.Name(), s, p.link.spec.Name, p.signal)
		case p.link.rank() > l.rank():
			return fmt.Errorf("plugin %q is a %s and cannot read %q, which the %s %q provides after it",
				name, l.spec.Role, s.Name(), p.link.spec.Role, p.link.spec.Name)
		}
		if err := n.visit(p.link); err != nil {
			return err
		}
	}
	n.sorted = append(n.sorted, l)
	return nil
}
