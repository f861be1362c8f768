package remote

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"
	goplugin "github.com/hashicorp/go-plugin"
	"github.com/hashicorp/go-plugin/runner"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/remote/protocol"
	"github.com/estune/estune/pkg/settings"
)

// defaultTimeout is how long a plugin may take over one step.
const defaultTimeout = 10 * time.Second

// slowCall is how many timeouts starting, saving, restoring and closing may each take.
const slowCall = 6

// Command says how to run a plugin.
type Command struct {
	// Name is the plugin's name in the chain. If it is empty, the plugin's own stands.
	Name string
	// Args holds the program and its arguments. No shell is involved.
	Args []string
	// Dir is the plugin's working folder, to which a program's relative path refers. The default is the host's.
	Dir string
	// Timeout limits one step; starting, saving, restoring and closing get six times as long. 0 is ten seconds.
	Timeout time.Duration
	// Output receives what the plugin prints. The default is standard error.
	Output io.Writer
	// WaitForSink makes a sink answer each step before the next, as other plugins do. It is for when no training waits.
	WaitForSink bool
}

// Plugin is a plugin in another process. Close ends the process.
type Plugin interface {
	chain.Plugin
	chain.Stateful
	io.Closer
}

// Start launches a plugin and gives it its settings, a JSON object or nil.
func Start(c Command, settingsJSON []byte) (Plugin, error) {
	process, err := Launch(c)
	if err != nil {
		return nil, err
	}
	return process.Configure(settingsJSON)
}

// Process is a plugin's program that runs but has no settings yet.
type Process struct {
	command  Command
	child    *child
	client   *goplugin.Client
	rpc      protocol.PluginClient
	watchdog watchdog
	settings []settings.Setting
	// ctx ends every call when the process is given up.
	ctx      context.Context
	cancel   context.CancelFunc
	stopOnce sync.Once
}

// Launch starts a plugin's program. The caller goes on with Configure or Stop.
func Launch(c Command) (*Process, error) {
	if len(c.Args) == 0 || c.Timeout < 0 {
		return nil, fmt.Errorf("plugin %q needs a command, and a timeout that is not negative", c.Name)
	}
	c.Timeout = cmp.Or(c.Timeout, defaultTimeout)
	console := &console{name: cmp.Or(c.Name, filepath.Base(c.Args[0])), out: cmp.Or[io.Writer](c.Output, os.Stderr)}
	p := &Process{command: c, child: newChild(&c, console)}
	p.ctx, p.cancel = context.WithCancel(context.Background())
	if err := p.connect(); err != nil {
		p.abandon()
		p.Stop()
		return nil, fmt.Errorf("plugin %q did not start: %w", console.name, err)
	}
	return p, nil
}

func (p *Process) connect() error {
	p.client = goplugin.NewClient(&goplugin.ClientConfig{
		HandshakeConfig:  handshake,
		VersionedPlugins: versions(nil),
		AllowedProtocols: []goplugin.Protocol{goplugin.ProtocolGRPC},
		StartTimeout:     slowCall * p.command.Timeout,
		Logger:           hclog.NewNullLogger(),
		AutoMTLS:         runtime.GOOS == "windows",
		SyncStdout:       &lineWriter{handle: p.child.console.print},
		SyncStderr:       &lineWriter{handle: p.child.console.print},
		// go-plugin makes the socket's private folder only for a custom runner.
		UnixSocketConfig: &goplugin.UnixSocketConfig{TempDir: socketParent()},
		RunnerFunc: func(_ hclog.Logger, spec *exec.Cmd, socketDir string) (runner.Runner, error) {
			p.child.cmd.Env, p.child.socketDir = spec.Env, socketDir
			return p.child, nil
		},
		GRPCDialOptions: []grpc.DialOption{
			grpc.WithStaticStreamWindowSize(windowSize), grpc.WithStaticConnWindowSize(windowSize), grpc.WithDisableRetry(),
			grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxMessageSize)),
		},
	})
	began := time.Now()
	if err := p.shakeHands(); err != nil {
		if time.Since(began) >= slowCall*p.command.Timeout {
			return fmt.Errorf("it gave no handshake within %v%s", slowCall*p.command.Timeout, p.child.console.lastWords())
		}
		return p.child.explain(err)
	}
	go p.watchdog.watch(p.command.Timeout, p.ctx.Done(), p.abandon)
	return p.call(slowCall, p.describe)
}

func (p *Process) shakeHands() (err error) {
	defer func() {
		// go-plugin panics at a certificate that it has not asked for.
		if cause := recover(); cause != nil {
			err = fmt.Errorf("its handshake cannot be used, perhaps as it has a certificate that was not asked for (%v)", cause)
		}
	}()
	_, err = p.client.Start()
	return err
}

func (p *Process) describe() error {
	connection, err := p.client.Client()
	if err != nil {
		return err
	}
	dispensed, err := connection.Dispense(serviceKey)
	if err != nil {
		return err
	}
	p.rpc = dispensed.(protocol.PluginClient)
	description, err := p.rpc.Describe(p.ctx, &protocol.Empty{})
	p.settings = mirror[[]settings.Setting](description.GetSettings())
	return err
}

// Settings lists the settings that the plugin takes.
func (p *Process) Settings() []settings.Setting { return p.settings }

// Configure builds the plugin from its settings, a JSON object or nil. After an error the process has been stopped.
func (p *Process) Configure(settingsJSON []byte) (Plugin, error) {
	r := &remotePlugin{process: p}
	err := p.call(slowCall, func() error {
		spec, err := p.rpc.Configure(p.ctx, &protocol.Settings{Json: cmp.Or(string(settingsJSON), "{}")})
		if err != nil {
			return err
		}
		r.spec, r.stateful = mirror[chain.Spec](spec), spec.Stateful
		r.steps, err = p.rpc.Steps(p.ctx)
		return err
	})
	if err != nil {
		p.Stop()
		return nil, fmt.Errorf("plugin %q: %w", p.child.console.name, err)
	}
	r.spec.Name = cmp.Or(p.command.Name, r.spec.Name)
	r.wants = gradRequests{step: -1, next: r.spec.FirstMeasure.Has(chain.MeasureSampleGrads)}
	if r.spec.Role == chain.Sink && !p.command.WaitForSink {
		return newSink(r, sinkBacklog), nil
	}
	return r, nil
}

// call runs one exchange, which may take that many timeouts. Unless an error is the plugin's own answer, the process
// is given up.
func (p *Process) call(timeouts int64, exchange func() error) error {
	p.watchdog.arm(timeouts)
	err := exchange()
	p.watchdog.disarm()
	if err == nil {
		return nil
	}
	reply := status.Convert(err)
	if reply.Code() == codes.InvalidArgument || reply.Code() == codes.Aborted {
		return errors.New(reply.Message())
	}
	defer p.abandon()
	if p.watchdog.expired.Load() {
		return fmt.Errorf("it did not answer within %v, and was killed", time.Duration(timeouts)*p.command.Timeout)
	}
	return cmp.Or(p.child.death(), errors.New(reply.Message()))
}

// abandon kills the process, and ends the calls that wait for it.
func (p *Process) abandon() {
	p.cancel()
	p.child.kill()
}

func (p *Process) isAbandoned() bool { return p.ctx.Err() != nil }

// Stop asks the process to exit, kills it if it does not, and removes its socket.
func (p *Process) Stop() {
	p.stopOnce.Do(func() {
		// go-plugin's request to shut down has no deadline.
		timer := time.AfterFunc(exitGrace, p.abandon)
		defer timer.Stop()
		p.client.Kill()
		p.cancel()
		if p.child.socketDir != "" {
			_ = os.RemoveAll(p.child.socketDir) // go-plugin leaves it if the program could not be run.
		}
	})
}
